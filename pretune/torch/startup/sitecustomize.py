"""`pretune run` puts this folder on PYTHONPATH, so that every Python process under it is served once it imports torch.
Where a launcher replaces PYTHONPATH, the installed pretune.pth puts the folder back.

It runs before anything else in those processes, under any Python, and so imports next to nothing.
"""

import importlib.machinery
import importlib.util
import os
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120


def _enable() -> None:
    try:
        from pretune.torch.measure.orders import enable_for_run

        enable_for_run()
    except Exception as error:
        reason = f"not enabled in {sys.executable}: {error}"
        print(f"pretune: {reason}. PyTorch runs every call.", file=sys.stderr)
        # A command that is strict, or was to end the program after some steps, reads this and ends it now.
        with suppress(OSError, KeyError), open(f"{os.environ['PRETUNE_RUN']}.refusal", "w") as file:  # noqa: PTH123
            file.write(reason)


class _AfterTorch:
    """Finds torch as it would be found anyway, and has its loader call `_enable` afterwards."""

    _finding = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._finding:
            return None
        self._finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_enable(module: ModuleType) -> None:
                load(module)
                # A program that imports pretune.torch first is in the middle of that import, and enables at its end.
                if "pretune.torch" in sys.modules:
                    sys.modules["pretune.torch"].__dict__["_after_import"] = _enable
                else:
                    _enable()

            spec.loader.exec_module = load_and_enable
        return spec


def _run_the_hidden_sitecustomize() -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]  # noqa: PTH100
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _AfterTorch())
_run_the_hidden_sitecustomize()
