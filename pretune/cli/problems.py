"""`pretune problems`."""

from pretune.cli.common import JsonOption, print_json
from pretune.cli.workload_options import takes_workload
from pretune.workloads import Workload


@takes_workload
def problems(workload: Workload, as_json: JsonOption = False) -> None:
    """Print a workload's distinct problems as canonical JSON Lines, with their calls."""
    for item in workload.items:
        print_json(item.line())
