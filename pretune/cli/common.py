"""What commands share: consoles, JSON output, signals, and choosing a target."""

import signal
import sys
from collections.abc import Collection, Sequence
from typing import Any

import msgspec
from rich import box
from rich.console import Console
from rich.table import Column, Table

from pretune.schema.errors import BadInput
from pretune.schema.target import Target
from pretune.schema.text import printable
from pretune.settings import Settings


def _console(*, stderr: bool) -> Console:
    # Markup is off so that users' text stays text, in tables too: style with rich.text.Text or `style=`.
    # A pipe has no width, and its reader wants whole lines.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 400
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


out = _console(stderr=False)
err = _console(stderr=True)


def note(message: str) -> None:
    """Tell the user something on standard error, where it does not mix with results."""
    print(message, file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    """Print plain data or msgspec structs as one line of JSON."""
    print(msgspec.json.encode(value).decode())


def require_known(target_id: str, known: Collection[str]) -> None:
    if target_id not in known:
        raise BadInput(f"the cache does not know {target_id}; its targets are: {', '.join(known) or 'none'}")


def named_targets(config: Settings, targets: Sequence[str] | None, pools: Sequence[str] | None) -> list[str]:
    """The distinct ids that --target and --pool name."""
    target_ids = [Target.parse(text).id for text in targets or ()]
    if pools:
        if config.broker_url is None:
            raise BadInput("--pool needs the fleet's Redis: set PRETUNE_URL or give --url, or name a --target")
        from pretune.cache.connection import connect
        from pretune.jobs.pools import check_pool_name, pool_targets

        with connect(config.broker_url) as client:
            registered = pool_targets(client)
        for pool in map(check_pool_name, pools):
            if pool not in registered:
                known = printable(", ".join(sorted(registered))) or "none"
                raise BadInput(f"the pool {pool} has no target yet; the pools that have one are: {known}")
            target_ids.append(registered[pool])
    return list(dict.fromkeys(target_ids))


def named_target(config: Settings, target: str | None, pool: str | None) -> str | None:
    """The same for a command that works on one target."""
    if target is not None and pool is not None:
        raise BadInput("give --target or --pool, not both")
    found = named_targets(config, () if target is None else [target], () if pool is None else [pool])
    return next(iter(found), None)


def choose_target(given: str | None, known: Collection[str]) -> str:
    """The id that was given, else the only known one, else the only known GPU target, else this machine's."""
    if given is not None:
        return Target.parse(given).id
    gpus = [target for target in known if target != "cpu"]
    if len(gpus) == 1 or len(known) == 1:
        return next(iter(gpus or known))
    if not known:
        raise BadInput("no target has plans yet: run `pretune tune`, or set PRETUNE_URL or PRETUNE_SNAPSHOT")
    from pretune.backends.devices import NoGpu
    from pretune.ops.table import open_backend

    try:
        here = open_backend(0).target.id
    except NoGpu:
        here = None
    if here is None or here not in known:
        raise BadInput(f"choose a target with --target: {', '.join(sorted(known))}")
    return here


def interrupt_on_sigterm() -> None:
    """Unwind on SIGTERM, and on a hang-up that is not being ignored, as on Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def figures_table(texts: Sequence[str], figures: Sequence[str]) -> Table:
    """With these headings: columns of text, which folds, and then columns of figures."""
    columns = [Column(heading, overflow="fold") for heading in texts]
    columns += [Column(heading, justify="right", no_wrap=True) for heading in figures]
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
