"""The ways in which people and spreadsheets write a problem's field names and values."""

import re
import reprlib
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from pretune.schema import norm, pool, resize
from pretune.schema.attention import HEADS_FIRST, MASK_AXES, MASKS
from pretune.schema.conv import ACTIVATIONS, DIRECTIONS, RESIDUALS
from pretune.schema.cross_entropy import REDUCTIONS
from pretune.schema.dtypes import FLOATS, FP8
from pretune.schema.errors import ProblemError
from pretune.schema.gemm import EPILOGUES
from pretune.schema.problem import ANNOTATIONS, OPS
from pretune.schema.tensor import LAYOUTS
from pretune.workloads.tally import Unsupported


def normalized(word: str) -> str:
    """In lower case, without spaces or punctuation."""
    return re.sub(r"[\s_.:-]", "", word.lower())


def _table(canonical: Any, **others: str) -> dict[str, str]:
    table = {normalized(word): word for word in canonical}
    return table | {normalized(other): word for word, listed in others.items() for other in listed.split()}


_FIELDS = _table(
    ("op", *ANNOTATIONS, *(name for kind in OPS.values() for name in kind.__struct_fields__)),
    op="operation",
    name="label",
    count="calls",
    per_step="calls_per_step",
    dtype="data_type precision",
    input="input_shape",
    weight="weight_shape filter filter_shape",
    stride="strides",
    dilation="dilations",
    padding="pad paddings",
    groups="group num_groups",
    batch="batch_count batch_size",
    trans_a="transpose_a",
    trans_b="transpose_b",
    ldd="ldc",
    stride_d="stride_c",
    out_dtype="output_dtype",
    mode="pool_mode pooling_mode pool_type pooling_type",
    window="window_size window_shape kernel_size kernel_shape ksize pool_size",
    heads="num_heads n_heads nheads num_attention_heads q_heads num_q_heads",
    kv_heads="num_kv_heads n_kv_heads nheads_k num_key_value_heads",
    q_len="seq_len seq_len_q q_seq_len",
    kv_len="seq_len_k seq_len_kv kv_seq_len",
    head_dim="head_size",
    value_dim="v_head_dim",
    causal="is_causal",
    dropout="dropout_p",
    ceil="ceil_mode",
    count_padding="count_include_pad count_include_padding include_padding",
    kind="norm_type",
    running="track_running_stats",
    size="output_size",
    scale="scale_factor",
    classes="num_classes",
)
KNOWN = frozenset(_FIELDS.values())
_DTYPES = _table(
    FLOATS + FP8,
    f16="float16 fp16 half",
    bf16="bfloat16 bfp16",
    f32="float32 fp32 float single",
    tf32="tfloat32 tensorfloat32",
    f64="float64 fp64 double",
    e4m3="float8_e4m3fn float8_e4m3 fp8_e4m3 f8_e4m3 e4m3fn",
    e5m2="float8_e5m2 fp8_e5m2 f8_e5m2",
)
WORDS = {
    "op": _table(
        OPS,
        conv="convolution conv1d conv2d conv3d",
        gemm="matmul mm bmm",
        pool="pooling pool1d pool2d pool3d",
        attention="sdpa scaled_dot_product_attention",
        norm="normalization",
        resize="interpolate upsample",
        cross_entropy="cross_entropy_loss softmax_cross_entropy softmax_cross_entropy_loss",
    ),
    "mode": _table(pool.MODES + resize.MODES, max="maximum", average="avg ave mean", linear="bilinear trilinear"),
    "kind": _table(norm.KINDS, **{kind: f"{kind}_norm" for kind in norm.KINDS}),
    "reduction": _table(REDUCTIONS),
    "mask": _table(MASKS, none="false no", bool="boolean", additive="float bias"),
    "mask_axes": _table(MASK_AXES),
    "heads_first": _table(HEADS_FIRST, none="false no", qkv="true yes all"),
    **dict.fromkeys(("dtype", "b_dtype", "out_dtype", "weight_dtype", "loss_dtype"), _DTYPES),
    "direction": _table(
        (*DIRECTIONS, "backward"),
        backward="bwd bprop",
        forward="fwd fprop",
        backward_data="dgrad bwd_data backward_input grad_input",
        backward_filter="wgrad wrw bwd_filter bwd_weight bwd_weights backward_weight backward_weights grad_weight",
    ),
    "layout": _table(
        LAYOUTS,
        channels_first="ncw ncl nchw ncdhw contiguous contiguous_format",
        channels_last="nwc nlc nhwc ndhwc channels_last_3d",
    ),
    "activation": _table(ACTIVATIONS, identity="none linear", swish="silu", leaky_relu="lrelu"),
    "residual": _table(RESIDUALS, none="false no", before_activation="before", after_activation="after"),
    "epilogue": _table(EPILOGUES, none="default", relu_bias="bias_relu", gelu_bias="bias_gelu"),
}

_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True)
_TRUTH |= dict.fromkeys(("false", "f", "no", "n", "off", "0"), False)
_PREFIX = re.compile(r"^(torch|numpy|np|c10|(cublaslt)?epilogue)")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,. '_\u2019\xa0\u202f])\d{3}(\1\d{3})*")
_NUMBER = re.compile(r"[+-]?(\d{1,30}\.?\d{0,30}|\.\d{1,30})(e[+-]?\d{1,3})?", re.IGNORECASE)
_TOKEN = re.compile(r"[\[\]()]|[^\[\]()\s,;|\u00d7]+")
_BETWEEN = re.compile(r"(\d{1,15}) ?~ ?(\d{1,15})")
_BETWEEN_IN_JSON = re.compile(r"""\{ ?["']?between["']? ?: ?\[ ?(\d{1,15}) ?, ?(\d{1,15}) ?\] ?\}""")
_BY = re.compile(r"(?<=\d)\s*+[xX]\s*(?=\d)")


class Form(NamedTuple):
    flag: bool
    per_axis: bool
    fraction: bool


@lru_cache(maxsize=1024)
def form_of(field: str, op: str | None = None) -> Form:
    """What a field holds. A convolution's `weight` is a shape and a norm's a flag; with no op, the first op's."""
    kinds = [OPS[op]] if op else OPS.values()
    held = next((each.type for kind in kinds for each in msgspec.structs.fields(kind) if each.name == field), None)
    return Form(held is bool, "tuple[" in str(held), "float" in str(held))


@lru_cache(maxsize=1024)
def field_name(written: str) -> str:
    """Our name for a field. One that is not ours comes back as it was, for the schema to refuse."""
    return _FIELDS.get(normalized(written), written)


def renamed(pairs: Iterable[tuple[str, Any]], rename: Callable[[str], str] = str) -> dict[str, Any]:
    """The pairs as a dict, in which no name may come twice."""
    entry: dict[str, Any] = {}
    for written, value in pairs:
        if (name := rename(written)) in entry:
            raise ProblemError(name[:50], "given twice" if rename is str else "given twice, by this or another name")
        entry[name] = value
    return entry


@lru_cache(maxsize=1024)
def canonical_word(field: str, written: str) -> str:
    return WORDS[field].get(_PREFIX.sub("", normalized(written)), written)


def float_type(written: str) -> str:
    """The dtype that a recording names. Raises Unsupported for one that pretune does not tune."""
    dtype = canonical_word("dtype", written)
    if dtype not in FLOATS + FP8:
        raise Unsupported("calls with an unsupported dtype", written)
    return dtype


def parse_value(field: str, value: Any, op: str | None = None) -> Any:
    """A value as the schema spells it. Lists and ranges that are sweeps stay what they are."""
    form = form_of(field, op)
    if type(value) is int and not form.flag:
        return value
    if isinstance(value, str):
        value = _from_text(field, form, _BETWEEN_IN_JSON.sub(r"\1~\2", value.strip()))
    return _parse_nested(field, form, value, depth=2)


def _parse_nested(field: str, form: Form, value: Any, depth: int) -> Any:
    if isinstance(value, list) and depth:
        as_it_is = () if form.flag else (int,)
        return [each if type(each) in as_it_is else _parse_nested(field, form, each, depth - 1) for each in value]
    if isinstance(value, str):
        if field in WORDS:
            return canonical_word(field, value)
        return _TRUTH.get(value.lower(), value) if form.flag else _number(value)
    if form.flag and value in (0, 1):
        return bool(value)
    return "none" if field == "residual" and value is False else value


def _from_text(field: str, form: Form, text: str) -> Any:
    if field in WORDS and canonical_word(field, text) in WORDS[field].values():
        return text
    if form.fraction and form.per_axis:
        text = _BY.sub(" ", re.sub(r"(?<![\d.])0,(?=\d)", "0.", text))
        if pair := re.fullmatch(r"(?:[\d.]+ )?(\d{1,9}),(\d{1,9})(?: [\d.]+)?", text):
            ways = "write {0}.{1} for that number, or {0}x{1} for two axes".format(*pair.groups())
            raise ProblemError(field, f"{reprlib.repr(text)} is ambiguous: {ways}")
    elif form.fraction:
        text = text.replace(",", ".") if text.startswith("0,") else text
    elif field == "per_step" and ("." in text or not _GROUPED.fullmatch(text)):
        text = text.replace(",", ".")
    elif form.per_axis:
        text = _BY.sub(" ", text.removeprefix("torch.Size"))
    elif grouped := _GROUPED.fullmatch(text):
        mark, plain = grouped[1], text.replace(grouped[1], "")
        if mark == "." or (mark in ", " and f"{mark}0" not in text):  # 64,128 may be two sizes, and 1.000 may be 1
            other = "" if mark == "." else f", or [{text.replace(mark, ', ')}] for a sweep"
            raise ProblemError(field, f"{text!r} is ambiguous: write {plain} for that number{other}")
        return plain
    elif re.fullmatch(r"\d+,0+", text):
        return text.partition(",")[0]
    return _nested(field, text)


def _nested(field: str, text: str) -> Any:
    """Text such as "[1, (2, 3)]" as nested lists. Text with one item and no brackets is that item."""
    open_lists: list[list[Any]] = [[]]
    for token in _TOKEN.findall(re.sub(r"\s*(\.\.|[:*~])\s*", r"\1", " ".join(text.split()))):
        if token in ("[", "("):
            open_lists[-1].append([])
            open_lists.append(open_lists[-1][-1])
        elif token in ("]", ")"):
            open_lists.pop()
        else:
            open_lists[-1].append(_number(token.strip("'\"")))
        if not 1 <= len(open_lists) <= 4:
            break
    if len(open_lists) != 1:
        raise ProblemError(field, f"the brackets of {reprlib.repr(text)} do not match, or nest too deeply")
    (items,) = open_lists
    return items[0] if len(items) == 1 else items or text


def _number(text: str) -> Any:
    if between := _BETWEEN.fullmatch(text):
        return {"between": [int(between[1]), int(between[2])]}
    if not _NUMBER.fullmatch(text):
        return "all" if text.lower() == "all" else text
    return int(text) if text.lstrip("+-").isdigit() else float(text)
