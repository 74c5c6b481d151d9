"""`pretune problems`."""

from pretune.cli.common import JsonOption, print_json
from pretune.cli.workload_options import takes_workload
from pretune.schema.problem import problem_fields
from pretune.workloads import Workload


@takes_workload
def problems(workload: Workload, as_json: JsonOption = False) -> None:
    """Print a workload's distinct problems as canonical JSON Lines, with their calls per step."""
    for item in workload.items:
        print_json(problem_fields(item.problem) | ({"name": item.name} if item.name else {}) | {"count": item.count})
