"""From an ATen call, as PyTorch's profiler records it, to the problems that the PyTorch runtime asks for."""

import inspect
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from pretune.schema.aten import ATEN, NotServed, TensorMeta, attention, cross_entropy, gemm
from pretune.schema.dtypes import FP8
from pretune.schema.errors import BadInput
from pretune.schema.fields import flag
from pretune.schema.problem import Problem
from pretune.schema.tensor import layout_strides, packed_strides
from pretune.workloads.spellings import canonical_word
from pretune.workloads.tally import Tally, Unsupported

Transposes = tuple[bool, bool]  # of A and of B

PRODUCTS = frozenset(gemm.OPERATORS)
_NO_TENSOR = ("", "Scalar", "ScalarList")
_SCALAR_TYPES = {5: "f16", 6: "f32", 15: "bf16"}  # c10::ScalarType
_WHOLE_NUMBERS = re.compile(r"\[(-?[0-9]{1,15}(, ?|(?=\])))*\]|-?[0-9]{1,15}")
_OTHER_FORM = "calls of an overload that the runtime does not serve"
OTHER_OPS = "other ops"
_REASONS = {  # the first pattern that is found gives the reason; None is for what lies around or inside a call
    r"^aten::(conv(_transpose)?\dd|linear|matmul|einsum|\w*_conv\w*|_batch_norm_impl_index)$": None,
    r"^aten::((adaptive_)?(max|avg)_pool\dd(_with_indices)?|(batch|instance|group|layer|rms)_norm)$": None,
    r"autograd::|^\w+Backward\d*$|^aten::_\w*(cudnn|flash|efficient)_attention": None,
    r"(?i)attention|mm(_|$)|addmv|::mv$|rnn|lstm|gru": "other products and layers that pretune does not tune",
    r"pool": "other pooling that pretune does not tune",
    r"": OTHER_OPS,
}


class Arguments(msgspec.Struct):
    """One entry per argument in each list. Older releases record no strides, and the oldest no scalars."""

    dims: list[list[int | list[int]]] = msgspec.field(name="Input Dims")
    types: list[str] = msgspec.field(name="Input type")
    strides: list[list[int | list[int]]] | None = msgspec.field(name="Input Strides", default=None)
    scalars: list[str] | None = msgspec.field(name="Concrete Inputs", default=None)
    with_gradients: bool = False  # not the profiler's own field


def problems_of(
    name: str, recorded: bytes, tally: Tally, tf32: Mapping[str, bool], transposes: Transposes | None, wide_loss: bool
) -> list[Problem]:
    """`recorded` is the call's arguments as a JSON object. What else is known is `tf32`, by op, `transposes`, and
    whether losses are f32 whatever their logits are."""
    operator = name.removeprefix("aten::")
    if operator not in ATEN:
        raise Unsupported("calls that bypass the operators that the runtime serves", name)
    try:
        arguments = msgspec.json.decode(recorded, type=Arguments, strict=False)
        if operator in PRODUCTS:
            problems = _product(operator, arguments, tally, transposes)
        elif operator == attention.NAME:
            problems = _attention(arguments, tally)
        elif operator == cross_entropy.NAME:
            problems = _plain(operator, arguments, tally, training=arguments.with_gradients, autocast=wide_loss)
        else:
            problems = _plain(operator, arguments, tally)
    except NotServed as call:
        raise Unsupported(str(call), arguments.types[0] if "dtype" in str(call) else name) from call
    except (BadInput, msgspec.DecodeError) as error:
        raise BadInput(f"{name}: {error}") from error
    except IndexError as error:
        raise BadInput(f"{name}: it has too few arguments or axes") from error
    except (TypeError, ValueError, AttributeError) as error:  # a trace does not name the overload
        raise Unsupported(_OTHER_FORM, name) from error
    return [
        replace(problem, dtype=tally.math_dtype("f32", problem.op, tf32.get(problem.op)))
        if problem.dtype == "tf32"
        else problem
        for problem in problems
    ]


@lru_cache(maxsize=4096)
def why_left_out(name: str) -> str | None:
    """The reason to count an operator that is not in the table under, or None if it is not worth a mention."""
    return next(reason for pattern, reason in _REASONS.items() if re.search(pattern, name))


def _plain(operator: str, arguments: Arguments, tally: Tally, **context: bool) -> list[Problem]:
    if not any(arguments.scalars or ()) and not re.fullmatch(r"_?adaptive_\w+_backward", operator):  # it has none
        raise Unsupported("calls whose options are not recorded (PyTorch 2.1 and later do)", operator)
    values = _real_values(arguments)
    if arguments.strides is None and not re.search("(layer|rms|group)_norm|loss", operator):
        layout = tally.layout("the trace has no strides: assumed channels_first")
        for place, value in enumerate(values):
            if isinstance(value, TensorMeta) and len(value.shape) > 2:
                values[place] = value._replace(strides=layout_strides(value.shape, layout))
    return [posed.problem for posed in ATEN[operator](True, *values, **context)]


def _attention(arguments: Arguments, tally: Tally) -> list[Problem]:
    if not arguments.types:
        return []
    if not any(arguments.scalars or ()):
        raise Unsupported("attention whose options are not recorded (PyTorch 2.1 and later do)")
    values = _real_values(arguments)
    if arguments.strides is None:
        tally.note("the trace has no strides: assumed that attention's tensors lie as [batch, length, heads, size]")
        for place, tensor in enumerate(values[:3]):
            *_, heads, length, size = tensor.shape
            values[place] = tensor._replace(strides=(length * heads * size, size, heads * size, 1))
    return [posed.problem for posed in ATEN[attention.NAME](True, *values, training=arguments.with_gradients)]


def _product(operator: str, arguments: Arguments, tally: Tally, transposes: Transposes | None) -> list[Problem]:
    values, (_, *names) = _values(arguments), inspect.signature(ATEN[operator]).parameters
    named = {name: value for name, value in zip(names, values, strict=False) if value is not None}
    if not all(isinstance(named.get(name), TensorMeta) for name in "ab"):
        raise BadInput("it needs two matrices")
    if len(values) > len(names) or not isinstance(named.get("out", named["a"]), TensorMeta):
        raise Unsupported(_OTHER_FORM, f"aten::{operator}")
    if "out_dtype" in named:
        named["out_dtype"] = _SCALAR_TYPES.get(named["out_dtype"])
    if arguments.strides is None:
        for name, transposed in zip("ab", transposes or _assumed_transposes(named, tally), strict=True):
            *outer, rows, _ = named[name].shape
            if transposed:
                named[name] = named[name]._replace(strides=(*named[name].strides[: len(outer)], 1, rows))
    return [posed.problem for posed in ATEN[operator](True, **named)]


def _assumed_transposes(named: dict[str, Any], tally: Tally) -> Transposes:
    has_bias = "c" in named and len(named["b"].shape) == 2 and named["c"].shape == named["b"].shape[1:]
    note = "the trace has no strides: assumed packed matrices, and a linear layer's transposed B if there is a bias"
    assumed = tally.assume(note, trans_a=False, trans_b=has_bias or named["a"].dtype in FP8)
    return flag("trans_a", assumed["trans_a"]), flag("trans_b", assumed["trans_b"])


def _values(arguments: Arguments) -> list[Any]:
    """The arguments as the table takes them. One that is absent, or a scalar that was not recorded, is None."""
    scalars = dict(enumerate(arguments.scalars or ()))
    return [
        _scalar(place, scalars.get(place, "")) if kind in _NO_TENSOR else _tensor(place, arguments)
        for place, kind in enumerate(arguments.types)
    ]


def _real_values(arguments: Arguments) -> list[Any]:
    return [value.real if isinstance(value, complex) else value for value in _values(arguments)]


def _tensor(place: int, arguments: Arguments) -> TensorMeta:
    kind, shape = arguments.types[place], _sizes(arguments.dims[place])
    if kind == "TensorList":  # of scales, whose type is not recorded
        if len(arguments.dims[place]) != 1:
            raise NotServed(gemm.OTHER_SCALES)
        kind = "float"
    strides = packed_strides(shape) if arguments.strides is None else _sizes(arguments.strides[place])
    if not strides and shape:
        raise Unsupported("calls on sparse or nested tensors")
    if len(strides) != len(shape):
        raise BadInput(f"argument {place} has {len(shape)} sizes and {len(strides)} strides")
    return TensorMeta(
        shape, strides, "i64" if kind in ("long int", "long", "__int64") else canonical_word("dtype", kind)
    )


def _sizes(recorded: list[Any]) -> tuple[int, ...]:
    """A tensor's sizes or strides, or those of the first in a list."""
    return tuple(map(int, recorded[0] if recorded and isinstance(recorded[0], list) else recorded))


def _scalar(place: int, text: str) -> Any:
    if text in ("", "True", "False"):
        return text == "True" if text else None
    if _WHOLE_NUMBERS.fullmatch(numbers := text.replace("True", "1").replace("False", "0")):
        values = [int(number) for number in re.findall("-?[0-9]+", numbers)]
        return values if text.startswith("[") else values[0]
    try:
        return complex(text.replace(",", "+").replace("+-", "-"))  # alpha or beta
    except ValueError:
        raise BadInput(f"argument {place}: expected numbers, got {text[:40]!r}") from None
