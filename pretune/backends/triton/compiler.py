"""Compile a Triton kernel ahead of time. This needs no GPU."""

import atexit
import os
import shutil
import sys
import tempfile
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import msgspec

from pretune.backends.program import with_shared_bytes
from pretune.backends.triton.source import TritonSource
from pretune.schema.errors import PlanError

_MISSING = "Triton is not installed, and many of pretune's own kernels, such as all its norms, need it to be compiled"


def require_triton() -> None:
    if not _is_installed():
        raise PlanError(_MISSING)


@cache
def _is_installed() -> bool:
    if find_spec("triton") is None:
        print(f"pretune: {_MISSING}.", file=sys.stderr)
        return False
    return True


def compile_triton(text: str, compute_capability: tuple[int, int]) -> bytes:
    require_triton()
    import triton
    from triton.backends.compiler import GPUTarget

    source = msgspec.json.decode(text, type=TritonSource)
    function = getattr(import_module(f"{source.package}.kernel"), source.function)
    signature = {name: source.parameters.get(name, ("constexpr",))[0] for name in function.arg_names}
    constants = {name: tuple(value) if isinstance(value, list) else value for name, value in source.constants.items()}
    hints = {
        (function.arg_names.index(name),): [["tt.divisibility", multiple]]
        for name, (_, multiple) in source.parameters.items()
        if multiple > 1
    }
    target = GPUTarget("cuda", 10 * compute_capability[0] + compute_capability[1], 32)
    options = {"num_warps": source.warps, "debug": True, "sanitize_overflow": False}  # debug keeps assertions
    try:
        compiled = triton.compile(triton.compiler.ASTSource(function, signature, constants, hints), target, options)
    except (triton.TritonError, RuntimeError, OSError) as error:
        raise PlanError(
            f"Triton could not compile {source.function}: {str(error.__cause__ or error)[-1000:]}"
        ) from None
    return with_shared_bytes(compiled.asm["cubin"], compiled.metadata.shared)


def start_helper() -> None:
    """For a process that only compiles. Triton writes its results to disk, and a pod's home may be read-only."""
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # which would double the stored code, and name this machine's paths
    if "TRITON_CACHE_DIR" not in os.environ and not os.access(os.path.expanduser("~"), os.W_OK):  # noqa: PTH111
        os.environ["TRITON_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="pretune-triton-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
