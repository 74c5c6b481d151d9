"""`pretune cancel`: take jobs off the queue."""

from typing import Annotated

import typer

from pretune import settings
from pretune.cli import options
from pretune.cli.common import named_targets, print_json
from pretune.cli.workload_options import takes_optional_workload
from pretune.jobs.fleet import open_fleet
from pretune.schema.errors import BadInput
from pretune.schema.problem import problem_key
from pretune.workloads import Workload


@takes_optional_workload
def cancel(
    workload: Workload | None,
    everything: Annotated[bool, typer.Option("--all", help="Every queued job.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="Clear every failed job.")] = False,
    target: options.Targets = None,
    pool: options.Pools = None,
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """Remove a workload's queued and failed jobs, by default on every target. Running jobs finish; plans stay."""
    if (workload is not None) == (everything or failed):
        raise BadInput("give either a WORKLOAD, or --all, --failed or both")
    config = settings.load(url)
    named = named_targets(config, target, pool)
    given = [problem_key(problem) for problem in workload.problems] if workload else []
    rows = []
    with open_fleet(config) as fleet:
        for target_id in named or [known.id for known in fleet.plans.targets()]:
            jobs = fleet.jobs(target_id)
            keys = given + (jobs.keys("queued") if everything else []) + (jobs.keys("failed") if failed else [])
            rows.append({"target": target_id, "cancelled": jobs.cancel(keys), "running": jobs.counts().running})
    if as_json:
        print_json({"targets": rows})
    else:
        lines = ("{target}: {cancelled} cancelled, {running} still running".format_map(row) for row in rows)
        print("\n".join(lines) or "No target is known, so nothing is queued.")
