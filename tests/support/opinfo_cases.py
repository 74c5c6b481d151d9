"""PyTorch's own samples of an operator or a module, varied in dtype, layout and form of call, and run on any device."""

import random
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

DTYPES = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "tf32": torch.float32,
    "f64": torch.float64,
}
VARIED_PER_PART = 16


class Source(NamedTuple):
    """An OpInfo, or a ModuleInfo such as nn.Linear."""

    name: str
    serves: str = ""  # the operators that its plain cases must have served
    parts: int = 1  # tests on a GPU. They hold every sample once, and then more variants until each has its share
    dtypes: tuple[str, ...] = tuple(DTYPES)  # the first is that of the plain cases
    plain: int = 4  # samples that also run as they are given
    most: int | None = None  # varied cases in a part on a GPU, where each compiles kernels of its own
    alike: int = 1  # samples in a row that get one dtype and layout, and so share problems that are dear to compile
    call: Callable | None = None  # takes the samples in place of the OpInfo's function
    variants: tuple[str, ...] = ("", "decomposed")  # most others are for PyTorch's overrides of its own kernels
    gpu_only: bool = False
    gated: bool = False  # the overrides are taken out, so that only a layer's gate can serve it
    aligned: bool = False  # PyTorch's own kernel may fault on an unaligned tensor
    compound: bool = False  # it chains operators, so one result may be mere rounding of the others' size
    own_gradients: bool = False  # PyTorch's kernels differ among themselves in gradients' strides and errors' words

    @property
    def label(self):
        name = f"{self.name.removeprefix('nn.functional.')}-{self.variants[0]}".rstrip("-")
        return f"gated-{name}" if self.gated else self.call.__name__ if self.call else name


class Sample(NamedTuple):
    label: str
    functions: dict[str, Callable]  # by the forms of call that it allows
    arguments: tuple
    named: dict


def _in_order(tensor, *inner):
    """With those axes innermost."""
    order = [axis for axis in range(tensor.dim()) if axis not in inner] + list(inner)
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)


def _among_nans(tensor, width, kept):
    wide = torch.full((*tensor.shape[:-1], width), torch.nan if tensor.is_floating_point() else 0).to(tensor.dtype)
    return wide[..., kept].copy_(tensor)


def _unaligned(tensor):
    return _among_nans(tensor.flatten(), tensor.numel() + 1, slice(1, None)).view(tensor.shape)


LAYOUTS = {
    "as given": lambda it: it,
    "channels last": lambda it: _in_order(it, 1) if it.dim() > 1 else it,  # and a matrix is transposed
    "heads inside": lambda it: _in_order(it, 1, it.dim() - 1) if it.dim() > 2 else it,
    "every other": lambda it: _among_nans(it, 2 * it.shape[-1], slice(None, None, 2)),
    "padded rows": lambda it: _among_nans(it, it.shape[-1] + 8, slice(it.shape[-1])),
    "expanded": lambda it: it[:1].expand(it.shape),
    "unaligned": _unaligned,
}
_LAYOUT_WEIGHTS = (5, 5, 2, 2, 2, 1)
_UNALIGNED_WEIGHT = 0.3  # one such tensor leaves a call to PyTorch
_GRADIENTS = ("gradients", "one gradient", "second gradients")


class Case(NamedTuple):
    sample: Sample
    form: str
    dtype: str
    seed: int | None = None  # it picks each tensor's layout. With None they are as given
    aligned: bool = False

    def run(self, device, dtype=None, *, absolute=False):
        """The tensors of each stage, or its error. With `dtype`, it computes in that from the same rounded inputs."""
        tensors = _Tensors(self, device, dtype or DTYPES[self.dtype], absolute)
        torch.backends.cudnn.conv.fp32_precision = "tf32" if self.dtype == "tf32" else "ieee"
        torch.backends.cuda.matmul.fp32_precision = "tf32" if self.dtype == "tf32" else "ieee"
        stages = {}
        with torch.inference_mode(self.form == "inference"):
            given = pytree.tree_map_only(torch.Tensor, tensors.placed, (self.sample.arguments, self.sample.named))
            try:
                self._run(stages, tensors, *given)
            except Exception as error:
                stages["error"] = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        return stages | {"inputs afterwards": _tensors_in(given)}

    def _run(self, stages, tensors, arguments, named):
        function = self.sample.functions[self.form]
        leaves = [each for each in _tensors_in((arguments, named)) if each.is_floating_point()]
        if self.form == "one gradient":
            leaves = [leaves[(self.seed or 0) % len(leaves)]]
        for leaf in leaves if self.form in _GRADIENTS else ():
            leaf.requires_grad_()
        result = function(*arguments, **named)
        if self.form in ("out", "resized out"):
            out = tensors.like(result, to_write=True) if self.form == "out" else result.new_empty(0)
            result = function(*arguments, **named, out=out), out
        stages["results"] = found = _tensors_in(result)
        for stage in ("gradients", "second gradients")[: (self.form in _GRADIENTS) + (self.form == _GRADIENTS[2])]:
            goes_on, outputs = stage != self.form == _GRADIENTS[2], [each for each in found if each.requires_grad]
            weights = [tensors.like(each).requires_grad_(goes_on) for each in outputs]
            stages[stage] = torch.autograd.grad(outputs, leaves, weights, create_graph=goes_on, allow_unused=True)
            found, leaves = _tensors_in(stages[stage]), leaves + weights

    def __str__(self):
        def shown(tensor):
            return f"<{list(tensor.shape)} by {list(tensor.stride())} at {tensor.storage_offset()}>"

        placed = _Tensors(self, "cpu", DTYPES[self.dtype], False).placed
        given = pytree.tree_map_only(torch.Tensor, lambda it: shown(placed(it)), self.sample[2:])
        return f"{self.sample.label}, {self.form}, {self.dtype}, seed {self.seed}: {given}".replace("'", "")


class _Tensors:
    """Makes one run's tensors. Every run of a case gets the same values and strides, in memory of its own."""

    def __init__(self, case, device, dtype, absolute):
        self._case, self._device, self._dtype, self._absolute = case, device, dtype, absolute
        self._chance, self._values = random.Random(case.seed), torch.Generator().manual_seed(0)
        self._usual = self._layout()

    def placed(self, tensor):
        layout = self._usual if self._chance.random() < 0.7 else self._layout()
        tensor = LAYOUTS[layout](tensor) if tensor.dim() and tensor.numel() else tensor
        memory = tensor.new_empty(0).set_(tensor.untyped_storage())
        if tensor.dtype == torch.float32:
            memory = memory.to(DTYPES[self._case.dtype]).to(self._dtype)
            memory = torch.where(memory.isfinite(), memory.abs(), memory) if self._absolute else memory
        memory = memory.to(self._device, copy=True, non_blocking=True)
        return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()

    def like(self, result, *, to_write=False):
        drawn = self.placed(torch.randn(result.shape, generator=self._values))
        return drawn.to(result.dtype) if to_write else drawn

    def _layout(self):
        weights = (*_LAYOUT_WEIGHTS, 0 if self._case.aligned else _UNALIGNED_WEIGHT)
        return "as given" if self._case.seed is None else self._chance.choices(list(LAYOUTS), weights)[0]


def _tensors_in(tree):
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, torch.Tensor)]


def plain_cases(source):
    """A few samples as PyTorch gives them, in every form, and all the inputs that it must refuse."""
    samples, refused = _samples(source)
    few = random.Random(0).sample(samples, min(len(samples), source.plain))
    forms = [(each, form) for each in few for form in each.functions if form in ("gradients", "out", "in place")]
    return [Case(sample, form, source.dtypes[0]) for sample, form in forms or product(few, ["inference"])] + [
        Case(sample, "inference", source.dtypes[0]) for sample in refused
    ]


def varied_cases(source, part, per_part=VARIED_PER_PART):
    """Neighbouring samples stay in one part, since they often pose the same problems."""
    samples, _ = _samples(source)
    total, cases = max(len(samples), source.parts * per_part), []
    for turn in range(total * part // source.parts, total * (part + 1) // source.parts):
        sample, seed = samples[turn % len(samples)], turn // source.alike
        form = random.Random(f"{source.label} form {turn}").choice(list(sample.functions))
        dtype = random.Random(f"{source.label} dtype {seed}").choice(source.dtypes)
        cases.append(Case(sample, form, dtype, seed, source.aligned))
    return cases


@cache
def _samples(source):
    """Valid ones and others. They are drawn on the CPU, so that every device gets the same."""
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    torch.manual_seed(0)
    random.seed(0)
    named = (op for op in op_db if op.name == source.name)
    drawn = [_of_operator(source, op) for op in named if op.variant_test_name in source.variants]
    drawn += [_of_module(info) for info in module_db if info.name == source.name]
    assert drawn, f"PyTorch has no samples of {source.name}"
    return [sample for valid, _ in drawn for sample in valid], [sample for _, refused in drawn for sample in refused]


def _of_operator(source, op):
    forms = ["inference", *_GRADIENTS * op.supports_autograd, *["out", "resized out"] * op.supports_out]
    functions = dict.fromkeys(forms, source.call or op.op)
    functions |= {"in place": op.inplace_variant} if op.inplace_variant and not source.call else {}

    def taken(kind, inputs):
        return [
            Sample(f"{op.variant_test_name} {kind} {place}".strip(), functions, (it.input, *it.args), it.kwargs)
            for place, it in enumerate(inputs)
            if not it.kwargs.get("dropout_p")  # a plan drops other weights
        ]

    errors = op.error_inputs("cpu") if op.error_inputs_func else ()
    valid = taken("sample", op.sample_inputs("cpu", torch.float32))
    return valid, taken("error input", (each.sample_input for each in errors))


def _of_module(info):
    def call(module, training, state, *arguments, **named):
        return torch.func.functional_call(module.train(training), state, arguments, named)

    def taken(label, given):
        module = info.module_cls(*given.constructor_input.args, **given.constructor_input.kwargs)
        for each in module.modules():
            if isinstance(each, torch.nn.Dropout | torch.nn.MultiheadAttention):
                each.p = each.dropout = 0.0
        functions = {form: partial(call, module, form != "inference") for form in ("inference", *_GRADIENTS)}
        return Sample(label, functions, (module.state_dict(), *given.forward_input.args), given.forward_input.kwargs)

    options = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": True}
    valid = [each for each in info.module_inputs_func(info, **options) if each.forward_input]
    errors = info.module_error_inputs_func(info, **options) if info.module_error_inputs_func else ()
    refused = [each.module_error_input for each in errors if each.error_on.name == "FORWARD_ERROR"]
    return (
        [taken(f"sample {place} {each.desc}".strip(), each) for place, each in enumerate(valid)],
        [taken(f"error input {place}", each) for place, each in enumerate(refused)],
    )
