"""`pretune target`: this machine's target id."""

from contextlib import ExitStack
from typing import Annotated

import msgspec
import typer

from pretune import settings
from pretune.cache import targets
from pretune.cli import options
from pretune.cli.common import note, print_json
from pretune.cli.devices import one_device, own_device
from pretune.jobs.fleet import open_fleet
from pretune.jobs.pools import check_pool_name, join_pool
from pretune.schema.errors import BadInput


def target(
    device: options.Device = "0",
    register: Annotated[
        bool, typer.Option("--register", help="Make the target known to the fleet, so that it can be sent jobs.")
    ] = False,
    pool: options.ServedPool = None,
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """Print the id of a GPU with the libraries that are loaded for it, or say what is missing."""
    if pool is not None and not register:
        raise BadInput("--pool goes with --register")
    pool = None if pool is None else check_pool_name(pool)
    name = one_device(device)
    with ExitStack() as stack:
        fleet = stack.enter_context(open_fleet(settings.load(url))) if register else None
        leased = stack.enter_context(own_device(name, fleet))
        facts = leased.facts
        if fleet:
            targets.register(fleet.cache, leased.target_info(fleet.plans.targets()))
            if pool:
                join_pool(fleet.queue, pool, facts.target.id, replace=True)
            note("Registered" + (f" as the target of the pool {pool}" if pool else ""))
    if as_json:
        print_json(
            {
                "target": facts.target.id,
                **msgspec.structs.asdict(facts.target),
                "uuid": facts.uuid,
                "driver": facts.driver,
            }
        )
    else:
        print(facts.target.id)
