"""The runtime: plans by problem, and convolutions and matrix products on arrays."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pretune import settings
from pretune.backends.devices import Device, current_device
from pretune.runtime.binding import BY_NUMPY, Arrays, Binding, bind, dtype_of, launch, strided
from pretune.runtime.executor import MOST_BUILT, Choice, Executor
from pretune.runtime.memory import device_of, memory_on
from pretune.schema.bounded import remember
from pretune.schema.calls import gemm_call, looks_channels_last
from pretune.schema.dtypes import FP8
from pretune.schema.errors import BadInput
from pretune.schema.problem import Problem, as_problem, parse_problem
from pretune.schema.record import DEFAULT_WORKSPACE_LIMIT, Policy, Record
from pretune.schema.target import Target

ProblemLike = Problem | Mapping[str, Any]


class Runtime:
    """Runs each problem with the fleet's plan if there is one, and else with the libraries' instant heuristic.

    It never benchmarks, and never fails or stalls because of the cache. One runtime serves every thread, stream and
    device of a process. Making it does not touch CUDA. `device` is the one that `plan`, `prefetch` and `target` are
    about: by default the GPU that is current when the first of them is called, or the cpu if there is none.
    """

    def __init__(
        self,
        url: str | None = None,
        workspace_limit: int = DEFAULT_WORKSPACE_LIMIT,
        deterministic: bool = False,
        *,
        full_precision: bool = False,
        device: Device | None = None,
    ) -> None:
        if isinstance(workspace_limit, bool) or not isinstance(workspace_limit, int) or workspace_limit < 0:
            raise BadInput(f"workspace_limit must be a whole number of bytes, 0 or more; got {workspace_limit!r}")
        self._settings = settings.load(url)
        self._policy = Policy(workspace_limit, bool(deterministic), full_precision=bool(full_precision))
        self._device = device
        self._executors: dict[Device, Executor] = {}
        self._choices: dict[tuple[Problem, Policy], Choice] = {}  # those of the default device
        self._bindings: dict[Any, Binding] = {}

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
        return self._call(_bind_conv, arrays, options | {"direction": "forward"})[0]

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
        return self._call(_bind_conv, arrays, options | {"direction": "backward_data", "input": input_shape})[0]

    def conv_backward_filter(
        self, x: Any, dy: Any, weight_shape: Sequence[int], *, out: Any = None, **options: Any
    ) -> Any:
        """The gradient of w."""
        arrays = {"x": x, "y": dy, "w": out}
        return self._call(_bind_conv, arrays, options | {"direction": "backward_filter", "weight": weight_shape})[0]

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
        tf32: bool = False,
        sm_count: int | None = None,
    ) -> Any:
        """d = epilogue(a @ b) for matrices or batches of them. Strides tell transposes and leading dimensions.

        An epilogue with a second output gives (d, aux) or (d, bias_grad). FP8 takes f32 scales of one element.
        """
        arrays = {"a": a, "b": b, "d": out, "bias": bias, "aux": aux, "scale_a": scale_a, "scale_b": scale_b}
        options = {"epilogue": epilogue, "accumulate": accumulate, "out_dtype": out_dtype, "tf32": tf32}
        outputs = self._call(_bind_gemm, arrays, options | {"sm_count": sm_count})
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _call(self, binder: Callable[..., Binding], arrays: Arrays, options: dict[str, Any]) -> list[Any]:
        arrays = {name: array for place, (name, array) in enumerate(arrays.items()) if array is not None or place < 2}
        devices = {name: device_of(name, array) for name, array in arrays.items()}
        device, *others = set(devices.values())
        if others:
            raise BadInput(f"the arrays must be on one device, and are on {devices}")
        signature = (
            repr(options),
            *((name, array.shape, array.strides, array.dtype) for name, array in arrays.items()),
        )
        binding = self._bindings.get(signature) or remember(
            self._bindings, signature, binder(arrays, **options), MOST_BUILT
        )
        with memory_on(device) as memory:
            return launch(self._executor(device), self._policy, binding, arrays, memory)

    def _executor(self, device: Device | None) -> Executor:
        if device is None:
            if self._device is None:
                self._device = current_device()
            executor = self._executor(self._device)
            self._choices = executor.choices
            return executor
        return self._executors.get(device) or self._executors.setdefault(device, Executor.on(device, self._settings))


def _bind_conv(arrays: Arrays, tf32: bool = False, residual_at: str = "before_activation", **fields: Any) -> Binding:
    (name, first), (_, second), *_ = arrays.items()
    if "layout" in fields or "dtype" in fields or "alignment" in fields:
        raise BadInput("layout, dtype and alignment are read from the arrays, and cannot be given")
    fields = {field: arrays[name].shape for field, name in (("input", "x"), ("weight", "w")) if name in arrays} | fields
    last = any(3 <= factor.ndim <= 5 and looks_channels_last(strided(factor)) for factor in (first, second))
    fields |= {
        "op": "conv",
        "dtype": dtype_of(name, first, tf32),
        "layout": "channels_last" if last else "channels_first",
    }
    fields |= {"bias": "bias" in arrays, "residual": residual_at if "residual" in arrays else None}
    return bind(parse_problem(fields), arrays)


def _bind_gemm(arrays: Arrays, tf32: bool, out_dtype: Any, **fields: Any) -> Binding:
    a, b, out = arrays["a"], arrays["b"], arrays.get("d")
    dtype = dtype_of("a", a, tf32)
    if out_dtype is None and out is not None:
        out_dtype = dtype_of("out", out)
    elif out_dtype is not None and not isinstance(out_dtype, str):
        out_dtype = BY_NUMPY.get(np.dtype(out_dtype), str(np.dtype(out_dtype)))
    fields |= {"dtype": dtype, "out_dtype": out_dtype, "b_dtype": dtype_of("b", b) if dtype in FP8 else None}
    fits = out is not None and out.shape[-2:] == (*a.shape[-2:-1], *b.shape[-1:])
    problem = gemm_call(strided(a), strided(b), strided(out) if fits else None, **fields)
    return bind(problem, arrays, unbatched=a.ndim == b.ndim == 2)
