"""The problems that a model poses on a GPU."""

import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from pretune.schema.errors import BadInput

if TYPE_CHECKING:
    from pretune.torch.trace.model_problems import ModelProblems

_RECORD = "record a real run with `pretune run --record FILE -- COMMAND`"


class Untraceable(BadInput, RuntimeError):
    """A model that cannot be followed without running it, or that fails on its inputs."""


def problems(
    model: torch.nn.Module, *inputs: Any, training: bool = False, autocast: torch.dtype | None = None, **named: Any
) -> "ModelProblems":
    """The problems of `model(*inputs, **named)` on a GPU, each with its calls. `training` adds the backward pass.

    No layer is computed, so no GPU is needed, the model may be on the meta device, and it is left as it was. A compiled
    model is the exception: it must be on a GPU, and is run twice. What is left out is named on standard error. Raises
    BadInput for a model that cannot be traced, such as one whose control flow depends on its layers' results.
    """
    # Slow to import, and every program that pretune serves imports this file.
    from pretune.torch.trace.known_values import NEEDS_VALUES
    from pretune.torch.trace.meta_trace import without_data
    from pretune.torch.trace.profiled_step import profiled

    if not isinstance(model, torch.nn.Module):
        raise Untraceable(f"problems() takes a torch.nn.Module, not {type(model).__name__}")
    if autocast not in (None, torch.float16, torch.bfloat16):
        raise Untraceable(f"autocast is torch.float16, torch.bfloat16 or None, not {autocast!r}")
    if autocast is None and torch.is_autocast_enabled("cuda"):
        autocast = torch.get_autocast_dtype("cuda")
    name = type(getattr(model, "_orig_mod", model)).__name__
    try:
        found, compiled = without_data(model, inputs, named, training, autocast)
        if compiled and not any(getattr(each, "is_cuda", False) for each in model.parameters()):
            raise Untraceable(
                f"{name} runs under torch.compile, which chooses layouts, padding and fusions on the GPU. Put the "
                f"model and its inputs on one, or {_RECORD}. For eager calls, pass the model that is not compiled"
            )
        if compiled:
            found = profiled(model, inputs, named, training, autocast)
    except Untraceable:
        raise
    except NEEDS_VALUES as error:
        raise Untraceable(
            f"{name} reads the values of a tensor{_place(error)}, which are not computed: {_RECORD}"
        ) from error
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise Untraceable(f"{name} failed on these inputs{_place(error)}: {cause}. If it runs, {_RECORD}") from error
    for reason, calls in found.left_out.items():
        print(f"pretune: left out {reason}: {calls:,}", file=sys.stderr)
    return found


def _place(error: Exception) -> str:
    """The last line of the user's code that an error came through."""
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
