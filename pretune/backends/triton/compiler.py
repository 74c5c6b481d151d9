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
from pretune.backends.triton.source import TritonSource, nested
from pretune.schema.errors import PlanError

_MISSING = "Triton is not installed, and most of pretune's own kernels need it to be compiled"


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
    kinds = nested(
        {path: source.parameters.get(path, ("constexpr",))[0] for path in (*source.parameters, *source.constants)}
    )
    signature = {name: kinds[name] for name in function.arg_names}

    def place(path: str) -> tuple[int, ...]:
        name, *inner = path.split(".")
        return function.arg_names.index(name), *map(int, inner)

    constants = {place(path): tuple(it) if isinstance(it, list) else it for path, it in source.constants.items()}
    hints = {place(path): [["tt.divisibility", of]] for path, (_, of) in source.parameters.items() if of > 1}
    target = GPUTarget("cuda", 10 * compute_capability[0] + compute_capability[1], 32)
    options = {"num_warps": source.warps, "enable_fp_fusion": True, "sanitize_overflow": False}
    options["debug"] = True  # which keeps assertions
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
