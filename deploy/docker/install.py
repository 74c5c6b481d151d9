"""Install pretune into an image's Python, and leave its PyTorch, cuDNN and cuBLAS as they are.

Usage: install.py SOURCE EXTRAS [TORCH]. Plans hold for exact library versions, so a worker whose libraries had moved
would tune for a target that no runtime has. TORCH is the PyTorch that `auto` gives an image with none of these.
"""

import importlib
import os
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

KEPT = re.compile(r"torch|cuda-toolkit|nvidia-(cudnn|cublas|cuda-runtime|cuda-nvrtc|nvjitlink)(-cu\d+)?")


def kept_versions() -> dict[str, str]:
    names = {re.sub(r"[-_.]+", "-", each.metadata.get("Name", "")).lower() for each in metadata.distributions()}
    return {name: metadata.version(name) for name in sorted(names) if KEPT.fullmatch(name)}


def default_extras(has_torch: bool) -> str:
    if not has_torch:
        return "cuda13,cuda13-libs"
    import torch

    major = str(torch.version.cuda).partition(".")[0]
    if major not in ("12", "13"):
        sys.exit(
            f"The base image's PyTorch is not built for CUDA 12 or 13 (torch.version.cuda is {torch.version.cuda})"
        )
    return f"cuda{major}"


def tested_pins(source: Path, extras: str) -> list[str]:
    """The pins of these two are CUDA 13's."""
    lines = (source / "constraints.txt").read_text().splitlines()
    return [line for line in lines if not ("cuda12" in extras and line.startswith(("cuda-bindings=", "cuda-toolkit=")))]


def pip_install(wanted: list[str], pins: list[str]) -> bool:
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        print(*pins, sep="\n", file=constraints, flush=True)
        command = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--constraint", constraints.name, *wanted]
        done = subprocess.run(command, env=os.environ | {"PIP_BREAK_SYSTEM_PACKAGES": "1"}, check=False)
    importlib.invalidate_caches()
    return not done.returncode


def install(source: Path, extras: str, torch: str = "") -> None:
    bare = not kept_versions()
    if bare and extras == "auto" and torch and not pip_install([torch], []):
        sys.exit(f"pip could not install {torch}; with an empty TORCH the worker goes without PyTorch")
    before = kept_versions()
    if extras == "auto":
        extras = default_extras("torch" in before)
    kept = [f"{name}=={version}" for name, version in before.items()]
    # On someone's own image, a package that is good enough stays: pretune's pins would replace it.
    tested = [pin for pin in tested_pins(source, extras) if bare and pin.partition("=")[0] not in before]
    # pip heeds the requirements only of the packages that it is asked for.
    wanted = [f"{source}[{extras}]" if extras else str(source), *({"torch"} & before.keys())]
    if not pip_install(wanted, kept + tested):
        sys.exit(f"pip could not install pretune[{extras}]" + f" and keep {', '.join(kept)}" * bool(kept))
    added = sorted(kept_versions().keys() - before.keys())
    if "torch" in before and added:
        sys.exit(f"pretune[{extras}] added {', '.join(added)}, which could be loaded in place of PyTorch's own copy")


if __name__ == "__main__":
    install(Path(sys.argv[1]).resolve(), *sys.argv[2:])
