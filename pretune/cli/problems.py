"""`pretune problems`."""

from pretune import settings
from pretune.cache.library import open_library
from pretune.cli import options
from pretune.cli.common import print_json
from pretune.cli.workload_options import takes_optional_workload
from pretune.schema.errors import BadInput
from pretune.schema.target import Target
from pretune.workloads import Workload


@takes_optional_workload
def problems(
    workload: Workload | None,
    from_target: options.FromTarget = None,
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """Print a workload's distinct problems as canonical JSON Lines, with their calls."""
    if (workload is None) == (from_target is None):
        raise BadInput("give either a WORKLOAD or --from-target")
    if workload is None:
        from pretune.producer.stored import workload_of

        with open_library(settings.load(url)) as plans:
            workload, _ = workload_of(plans, Target.parse(from_target or "").id)
    for item in workload.items:
        print_json(item.line())
