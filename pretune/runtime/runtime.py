"""The runtime: plans by problem, and the ops on arrays."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pretune import settings
from pretune.backends.devices import Device, current_device
from pretune.runtime.binding import Arrays, Binding, launch
from pretune.runtime.choice import Choice
from pretune.runtime.executor import MOST_BUILT, Executor
from pretune.runtime.memory import GpuMemory, HostMemory, device_of
from pretune.runtime.ops.attention import bind_attention, held_mask
from pretune.runtime.ops.conv import bind_conv
from pretune.runtime.ops.cross_entropy import bind_cross_entropy, loss_scalars
from pretune.runtime.ops.gemm import bind_gemm
from pretune.runtime.ops.norm import bind_norm, norm_scalars, take_vectors
from pretune.runtime.ops.pool import bind_pool
from pretune.runtime.ops.resize import bind_resize
from pretune.schema.bounded import Recent
from pretune.schema.errors import BadInput
from pretune.schema.problem import Problem, as_problem
from pretune.schema.record import Policy, Record
from pretune.schema.target import Target

ProblemLike = Problem | Mapping[str, Any]


class Runtime:
    """Runs each problem with the fleet's plan if there is one, and else with the libraries' instant heuristic.

    It never benchmarks, and never fails or stalls because of the cache. One runtime serves every thread, stream and
    device of a process. Making it does not touch CUDA. `device` is the one that `plan`, `prefetch` and `target` are
    about: by default the GPU that is current when the first of them is called, or the cpu if there is none.
    With no `workspace_limit`, a plan may take 256 MiB, 1/64 of the GPU's memory or what the baseline would.
    """

    def __init__(
        self,
        url: str | None = None,
        workspace_limit: int | None = None,
        deterministic: bool = False,
        *,
        full_precision: bool = False,
        device: Device | None = None,
    ) -> None:
        if workspace_limit is not None and (type(workspace_limit) is not int or workspace_limit < 0):
            raise BadInput(f"workspace_limit must be a whole number of bytes, 0 or more; got {workspace_limit!r}")
        self._settings = settings.load(url)
        self._policy = Policy(
            workspace_limit, bool(deterministic), full_precision=bool(full_precision), standalone=True
        )
        self._device = device
        self._executors: dict[Device, Executor] = {}
        self._choices: dict[tuple[Problem, Policy], Choice] = {}  # those of the default device
        self._bindings = Recent[Any, Binding](MOST_BUILT)

    @property
    def target(self) -> Target:
        return self._executor(None).backend.target

    def plan(self, problem: ProblemLike, device: Device | None = None) -> Choice:
        """The plan for a problem, built and ready. It stays the same until `refresh`, unless it fails."""
        if device is None:
            try:
                return self._choices[problem, self._policy]  # type: ignore[index]
            except (KeyError, TypeError):
                pass
        return self._executor(device).choose(as_problem(problem), self._policy)

    def prefetch(self, problems: Iterable[ProblemLike], device: Device | None = None) -> int:
        """Bring these problems' records into memory in one round trip, and return how many the cache has."""
        return sum(isinstance(found, Record) for found in self._executor(device).fetch(map(as_problem, problems)))

    def refresh(self, problems: Iterable[ProblemLike] | None = None) -> None:
        """Ask the cache again for these problems, or for all, when they next come."""
        chosen = None if problems is None else [as_problem(problem) for problem in problems]
        for executor in list(self._executors.values()):
            executor.forget(chosen)

    def stats(self) -> dict[str, int]:
        """Lookups that were `hits` and `misses`, `fallbacks` from plans that failed, `timeouts`, `damaged` records,
        `round_trips` to Redis, and the `plans` now in memory."""
        totals = Counter(dict.fromkeys(("hits", "misses", "fallbacks", "timeouts", "damaged", "round_trips"), 0))
        for executor in list(self._executors.values()):
            totals.update(executor.source.stats())
        return {**totals, "plans": sum(len(executor.choices) for executor in list(self._executors.values()))}

    def flush(self) -> None:
        """Send the misses noted so far. This also happens in the background, and at exit."""
        for executor in list(self._executors.values()):
            executor.source.flush()

    def conv(self, x: Any, w: Any, *, out: Any = None, bias: Any = None, residual: Any = None, **options: Any) -> Any:
        """y = x * w, for x of [N, C, *spatial] and w of [K, C/groups, *filter]. Strides tell the layout.

        `options` are a problem's stride, padding, dilation, groups, accumulate, sm_count, activation and
        negative_slope; `tf32` allows TF32 math on f32 data; `residual_at` is before_activation or after_activation.
        """
        arrays = {"x": x, "w": w, "y": out, "bias": bias, "residual": residual}
        return self._call(bind_conv, arrays, options | {"direction": "forward"})["y"]

    def conv_backward_data(
        self,
        dy: Any,
        w: Any,
        input_shape: Sequence[int],
        *,
        out: Any = None,
        bias: Any = None,
        residual: Any = None,
        **options: Any,
    ) -> Any:
        """The gradient of x, which is also a transposed convolution. It takes what `conv` takes."""
        arrays = {"y": dy, "w": w, "x": out, "bias": bias, "residual": residual}
        return self._call(bind_conv, arrays, options | {"direction": "backward_data", "input": input_shape})["x"]

    def conv_backward_filter(
        self, x: Any, dy: Any, weight_shape: Sequence[int], *, out: Any = None, **options: Any
    ) -> Any:
        """The gradient of w."""
        arrays = {"x": x, "y": dy, "w": out}
        return self._call(bind_conv, arrays, options | {"direction": "backward_filter", "weight": weight_shape})["w"]

    def matmul(
        self,
        a: Any,
        b: Any,
        *,
        epilogue: str = "none",
        bias: Any = None,
        aux: Any = None,
        out: Any = None,
        accumulate: bool = False,
        out_dtype: Any = None,
        scale_a: Any = None,
        scale_b: Any = None,
        fast_accum: bool = False,
        tf32: bool = False,
        bf16_products: bool = False,
        sm_count: int | None = None,
    ) -> Any:
        """d = epilogue(a @ b) for matrices or batches of them. Strides tell transposes and leading dimensions.

        An epilogue with a second output gives (d, aux) or (d, bias_grad). FP8 takes f32 scales: one value each, or
        one for each row of a and each column of b.
        """
        arrays = {"a": a, "b": b, "d": out, "bias": bias, "aux": aux, "scale_a": scale_a, "scale_b": scale_b}
        options = {"epilogue": epilogue, "accumulate": accumulate, "out_dtype": out_dtype, "tf32": tf32}
        options |= {"sm_count": sm_count, "fast_accum": fast_accum, "bf16_products": bf16_products}
        return _one_or_all(self._call(bind_gemm, arrays, options))

    def pool(self, x: Any, *, out: Any = None, return_indices: bool = False, **options: Any) -> Any:
        """The maximum or average of each window, for x of [N, C, *spatial]. Strides tell the layout.

        `options` are a problem's mode, window, stride, padding, ceil and count_padding, or for adaptive pooling mode
        and size. With `return_indices` a maximum gives (y, indices), the int64 indices that `pool_backward` takes.
        """
        options |= {"direction": "forward", "return_indices": return_indices}
        return _one_or_all(self._call(bind_pool, {"x": x, "y": out}, options, needed=1))

    def pool_backward(
        self, dy: Any, input_shape: Sequence[int], *, indices: Any = None, out: Any = None, **options: Any
    ) -> Any:
        """The gradient of x, with the options that `pool` had. A maximum's needs its `indices`."""
        arrays = {"y": dy, "indices": indices, "x": out}
        return self._call(bind_pool, arrays, options | {"direction": "backward", "input": input_shape}, needed=1)["x"]

    def resize(self, x: Any, *, out: Any = None, **options: Any) -> Any:
        """x of [N, C, *spatial] at another size. `options` are a problem's mode, align_corners, and size or scale."""
        return self._call(bind_resize, {"x": x, "y": out}, options | {"direction": "forward"}, needed=1)["y"]

    def resize_backward(self, dy: Any, input_shape: Sequence[int], *, out: Any = None, **options: Any) -> Any:
        """The gradient of x, with the options that `resize` had."""
        options |= {"direction": "backward", "input": input_shape}
        return self._call(bind_resize, {"y": dy, "x": out}, options, needed=1)["x"]

    def norm(self, x: Any, *, kind: str, out: Any = None, return_stats: bool = False, **options: Any) -> Any:
        """y = (x - mean) * rstd * weight + bias. Layer and RMS norm are over the last axis; the others take
        [N, C, *spatial].

        `options` are weight, bias, eps and a group norm's groups. A batch norm moves its running_mean and running_var
        by `momentum`, in place, or with `training=False` normalizes by them. With `return_stats` it gives
        (y, mean, rstd), which `norm_backward` takes. An RMS norm's mean is None.
        """
        arrays, scalars = {"x": x, "y": out, **take_vectors(options)}, norm_scalars(options)
        outputs = self._call(bind_norm, arrays, options | {"kind": kind}, needed=1, scalars=scalars)
        return tuple(map(outputs.get, ("y", "mean", "rstd"))) if return_stats else outputs["y"]

    def norm_backward(
        self, dy: Any, x: Any, mean: Any, rstd: Any, *, kind: str, out: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        """(dx, dweight, dbias), with the options that `norm` had. Where there is no weight or bias, or with `frozen`,
        those gradients are None."""
        arrays = {"dy": dy, "x": x, "mean": mean, "rstd": rstd, "dx": out, **take_vectors(options)}
        scalars = norm_scalars(options)
        outputs = self._call(bind_norm, arrays, options | {"kind": kind}, scalars=scalars)
        return tuple(map(outputs.get, ("dx", "dweight", "dbias")))

    def cross_entropy(
        self,
        logits: Any,
        target: Any,
        *,
        weight: Any = None,
        out: Any = None,
        return_stats: bool = False,
        **options: Any,
    ) -> Any:
        """The loss of logits [rows, classes, *positions] against int64 class indices [rows, *positions].

        `options` are reduction, ignore_index, label_smoothing and loss_dtype. With `return_stats` it gives
        (loss, stats, total), which `cross_entropy_backward` takes. Only a mean has a total; else that is None.
        """
        arrays, scalars = {"logits": logits, "target": target, "weight": weight, "loss": out}, loss_scalars(options)
        outputs = self._call(bind_cross_entropy, arrays, options, scalars=scalars)
        return tuple(map(outputs.get, ("loss", "stats", "total"))) if return_stats else outputs["loss"]

    def cross_entropy_backward(
        self, dloss: Any, logits: Any, target: Any, stats: Any, total: Any, *, out: Any = None, **options: Any
    ) -> Any:
        """The gradient of the logits, with the weight and options that `cross_entropy` had."""
        arrays = {"dloss": dloss, "logits": logits, "target": target, "stats": stats, "total": total, "dlogits": out}
        arrays["weight"], scalars = options.pop("weight", None), loss_scalars(options)
        return self._call(bind_cross_entropy, arrays, options, needed=4, scalars=scalars)["dlogits"]

    def attention(
        self, q: Any, k: Any, v: Any, *, mask: Any = None, seed: Any = None, out: Any = None, **options: Any
    ) -> Any:
        """y = softmax(q k^T * scale + mask) v, for arrays of [batch, heads, length, size]. Strides tell the layout.

        `options` are a problem's causal, scale, dropout and training. A `mask` of booleans shows the keys that are
        true. With training or dropout it gives (y, stats), which `attention_backward` takes. Dropout needs a `seed`,
        an int64 array of one element.
        """
        arrays = {"q": q, "k": k, "v": v, "mask": held_mask(mask), "seed": seed, "y": out}
        return _one_or_all(self._call(bind_attention, arrays, options, needed=3))

    def attention_backward(
        self, dy: Any, q: Any, k: Any, v: Any, y: Any, stats: Any, *, mask: Any = None, seed: Any = None, **options: Any
    ) -> Any:
        """(dq, dk, dv), with the mask, seed and options that `attention` had."""
        arrays = {"dy": dy, "q": q, "k": k, "v": v, "y": y, "stats": stats, "mask": held_mask(mask), "seed": seed}
        return tuple(self._call(bind_attention, arrays, options | {"training": True}, needed=6).values())

    def _call(
        self,
        binder: Callable[..., Binding],
        arrays: Arrays,
        options: dict[str, Any],
        needed: int = 2,
        scalars: Sequence[float] = (),
    ) -> dict[str, Any]:
        """The first `needed` arrays may not be None."""
        given, devices, facts = {}, {}, [repr(options)]
        for place, (name, array) in enumerate(arrays.items()):
            if array is not None or place < needed:
                given[name], devices[name] = array, device_of(name, array)
                facts += name, array.shape, array.strides, array.dtype
        device, *others = set(devices.values())
        if others:
            raise BadInput(f"the arrays must be on one device, and are on {devices}")
        binding = self._bindings.get(signature := tuple(facts)) or self._bindings.add(
            signature, binder(given, **options)
        )
        memory = HostMemory() if device == "cpu" else GpuMemory(device)
        try:
            return launch(self._executor(device), self._policy, binding, given, memory, scalars)
        finally:
            memory.close()

    def _executor(self, device: Device | None) -> Executor:
        if device is None:
            if self._device is None:
                self._device = current_device()
            executor = self._executor(self._device)
            self._choices = executor.choices.hot
            return executor
        return self._executors.get(device) or self._executors.setdefault(device, Executor.on(device, self._settings))


def _one_or_all(outputs: dict[str, Any]) -> Any:
    first, *others = outputs.values()
    return (first, *others) if others else first
