"""Install pretune into an image's Python, and leave its PyTorch, cuDNN and cuBLAS as they are.

Usage: install.py SOURCE EXTRAS. Plans hold for exact library versions, so a worker whose libraries had moved would tune
for a target that no runtime has.
"""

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


def install(source: Path, extras: str) -> None:
    before = kept_versions()
    if extras == "auto":
        extras = default_extras("torch" in before)
    # On someone's own image, a package that is good enough stays: pretune's pins would replace it.
    pins = [f"{name}=={version}" for name, version in before.items()] or tested_pins(source, extras)
    # pip heeds the requirements only of the packages that it is asked for.
    wanted = [f"{source}[{extras}]" if extras else str(source), *({"torch"} & before.keys())]
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        print(*pins, sep="\n", file=constraints, flush=True)
        command = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--constraint", constraints.name, *wanted]
        if subprocess.run(command, env=os.environ | {"PIP_BREAK_SYSTEM_PACKAGES": "1"}, check=False).returncode:
            sys.exit(f"pip could not install pretune[{extras}]" + f" and keep {', '.join(pins)}" * bool(before))
    added = sorted(kept_versions().keys() - before.keys())
    if "torch" in before and added:
        sys.exit(f"pretune[{extras}] added {', '.join(added)}, which could be loaded in place of PyTorch's own copy")


if __name__ == "__main__":
    install(Path(sys.argv[1]).resolve(), sys.argv[2])
