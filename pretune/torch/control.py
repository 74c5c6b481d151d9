"""Turn serving on and off."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch

from pretune import settings
from pretune.runtime.switches import Disabled
from pretune.schema import fields
from pretune.schema.errors import PretuneError
from pretune.schema.problem import Problem, as_problem
from pretune.torch import internals
from pretune.torch.installation import Installation, MakeCounter
from pretune.torch.sites.router import REPLAY, Router, warn

current: Installation | None = None
_latest: Installation | None = None
_make: Callable[[], Installation]
device_and_url: tuple[str, str | None] = "cuda", None  # as `enable` was given them
recorder: MakeCounter | None = None  # set for a recording. It outlasts the program's own calls of `enable`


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
    strict: bool = False,
) -> None:
    """Serve this process's PyTorch calls from the cache. Call it while no other thread runs PyTorch. It does not touch
    CUDA, and replaces an earlier call's options.

    With `wait=False` no call waits for a lookup: PyTorch runs it until its plan has arrived. `prefetch` is loaded
    together at the first call. `hand_back=False` keeps operators overridden even where that does not pay.
    With no `workspace_limit`, a plan may take 256 MiB, 1/64 of the GPU's memory or what PyTorch's own call would.
    `device="cpu"` serves CPU tensors with the cpu target's plans, which is for trying things out and never for speed.
    With `replay="always"`, launches that repeat are replayed from CUDA graphs. That is your word that no other thread
    synchronizes the device, which would fail while one is recorded.
    With `strict`, it raises if the cache cannot be read, and CUDA's start does if that has no plans for these GPUs.
    """
    global device_and_url
    device = fields.choice("device", device, ("cuda", "cpu"))
    replay = fields.choice("replay", replay, tuple(REPLAY))
    limit = None if workspace_limit is None else fields.whole("workspace_limit", workspace_limit, 0, 1 << 62)
    problems, config = [as_problem(problem) for problem in prefetch], settings.load(url)
    disable()
    if reason := internals.unsupported(device):
        if strict:
            raise PretuneError(reason)
        warn(reason)
    elif recorder or not Disabled(config.disable).everything:
        if strict:
            _require_plans(config, device)
        device_and_url = device, url
        new_router = partial(Router, config, device, limit, wait, problems, replay, hand_back)
        _install(lambda: Installation(new_router(), recorder, device, hand_back and not recorder, list_plans))


def _require_plans(config: settings.Settings, device: str) -> None:
    from pretune.runtime.strict import require_own_target, require_targets

    check = partial(require_own_target, require_targets(config), device)
    if device == "cuda" and (torch.cuda.device_count() or config.chooses_gpus):
        torch.cuda._lazy_call(check)  # starting CUDA now would break a later fork
    else:
        check()


def refresh() -> None:
    """Take up the plans that have been stored since they were looked up. Call it while no other thread runs PyTorch."""
    if earlier := current:
        earlier.close(quietly=True)
        _install(_make).counts = earlier.counts


def _install(make: Callable[[], Installation]) -> Installation:
    global current, _latest, _make
    current = _latest = make()
    _make = make
    current.switch(on=True)
    return current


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
    """A child of a process that has not called an operator yet may still use CUDA, and so is served too. Any other
    starts afresh if it is being recorded."""
    global current, _latest
    if (inherited := current) and inherited.was_called:
        inherited.abandon()
        current = _latest = None
        if inherited.recorder:
            _install(_make)


os.register_at_fork(after_in_child=_after_fork)
