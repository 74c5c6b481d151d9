"""Turn the overrides on and off."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from pretune import settings
from pretune.runtime.switches import Disabled
from pretune.schema import fields
from pretune.schema.problem import Problem, as_problem
from pretune.torch import internals
from pretune.torch.installation import Installation
from pretune.torch.recording import Recorder
from pretune.torch.router import REPLAY, Router, warn

current: Installation | None = None
_latest: Installation | None = None


def enable(
    url: str | None = None,
    *,
    wait: bool = True,
    prefetch: Iterable[Problem | Mapping[str, Any]] = (),
    workspace_limit: int | None = None,
    hand_back: bool = True,
    list_plans: bool = False,
    device: str = "cuda",
    replay: str = "auto",
    _record_into: str | None = None,
) -> None:
    """Serve this process's convolutions, matrix products and pooling from the cache. Call it while no other thread runs
    PyTorch. It does not touch CUDA, and replaces an earlier call's options.

    With `wait=False` no call waits for a lookup: PyTorch runs it until its plan has arrived. `prefetch` is loaded
    together at the first call. `hand_back=False` keeps operators overridden even where that does not pay.
    With no `workspace_limit`, a plan may take 256 MiB or as much as PyTorch's own call would.
    `device="cpu"` serves CPU tensors with the cpu target's plans, which is for trying things out and never for speed.
    Launches that repeat are replayed from CUDA graphs: with `replay="auto"` where no other thread could synchronize the
    device while one is recorded, with `"always"` on your word that none does, or `"never"`.
    """
    global current, _latest
    device = fields.choice("device", device, ("cuda", "cpu"))
    replay = fields.choice("replay", replay, tuple(REPLAY))
    limit = None if workspace_limit is None else fields.whole("workspace_limit", workspace_limit, 0, 1 << 62)
    problems, config = [as_problem(problem) for problem in prefetch], settings.load(url)
    disable()
    if reason := internals.unsupported(device):
        warn(reason)
    elif _record_into or not Disabled(config.disable).everything:
        router, recorder = (
            Router(config, device, limit, wait, problems, replay),
            _record_into and Recorder(Path(_record_into)),
        )
        current = _latest = Installation(router, recorder or None, device, hand_back and not _record_into, list_plans)
        current.switch(on=True)


def enable_for_run() -> None:
    """Enable with the options of the `pretune run` that this process is under."""
    if options := settings.load().run_options:
        enable(**msgspec.json.decode(options.read_bytes()))


def disable() -> None:
    """Give every operator back to PyTorch, and print the line that would come at exit."""
    global current
    if current:
        current.close()
        current = None


def stats() -> dict[str, Any]:
    """Calls `served`, `passed` through and `missed` since `enable`, and the operators now `handed_back`."""
    if _latest is None:
        return {"served": 0, "passed": 0, "missed": 0, "handed_back": []}
    _latest.settle()
    return {**_latest.counts.totals, "handed_back": _latest.handed_back}


def _after_fork() -> None:
    """A child of a process that has not called an operator yet may still use CUDA, and so is served too."""
    global current, _latest
    if current and current.router.executors:
        current.abandon()
        current = _latest = None


os.register_at_fork(after_in_child=_after_fork)
