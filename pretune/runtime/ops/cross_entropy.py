"""Cross entropy on arrays."""

from math import prod
from typing import Any

from pretune.runtime.binding import Arrays, Binding, bind, dtype_name, dtype_of, packed_as, refuse_other_options
from pretune.schema import fields
from pretune.schema.cross_entropy import CrossEntropy
from pretune.schema.errors import BadInput

_EXACT_IN_F64 = 1 << 53


def loss_scalars(options: dict[str, Any]) -> tuple[float, float]:
    """Take them out of the options, which then only tell whether there is smoothing."""
    ignored = fields.whole("ignore_index", options.pop("ignore_index", -100), -_EXACT_IN_F64, _EXACT_IN_F64)
    options["label_smoothing"] = bool(share := fields.real("label_smoothing", options.get("label_smoothing", 0), 0, 1))
    return ignored, share


def bind_cross_entropy(arrays: Arrays, **options: Any) -> Binding:
    refuse_other_options("cross_entropy", options, "reduction", "ignore_index", "label_smoothing", "loss_dtype")
    logits, reduction = arrays["logits"], options.get("reduction", "mean")
    if logits.ndim < 2:
        raise BadInput(f"logits has shape {list(logits.shape)}, and this call needs [rows, classes, *positions]")
    rows, classes, *positions = logits.shape
    like_loss = (dtype_of(name, arrays[name]) for name in ("weight", "loss", "dloss") if name in arrays)
    problem = CrossEntropy(
        dtype=dtype_of("logits", logits),
        rows=rows,
        classes=classes,
        positions=prod(positions),
        direction="backward" if "dloss" in arrays else "forward",
        reduction=reduction,
        weight="weight" in arrays,
        smoothing=options["label_smoothing"],
        loss_dtype=dtype_name(options.get("loss_dtype")) or next(like_loss, None),
    )
    each = (rows, *positions)
    shapes = {"logits": logits.shape, "dlogits": logits.shape, "target": each, "stats": (3, *each)}
    shapes |= dict.fromkeys(("loss", "dloss"), each if reduction == "none" else ())
    return bind(problem, arrays, packed_as(problem, shapes))
