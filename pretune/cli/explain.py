"""`pretune explain`."""

from pretune import settings
from pretune.cache.library import open_library
from pretune.cli import options
from pretune.cli.common import choose_target, named_target, note, print_json
from pretune.cli.workload_options import takes_workload
from pretune.report.explanation import explanations
from pretune.report.explanation_text import explanation_lines
from pretune.report.job_states import queue_url_of
from pretune.schema.text import printable
from pretune.workloads import Workload


@takes_workload
def explain(
    workload: Workload,
    target: options.Target = None,
    pool: options.Pool = None,
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """Show each problem's baseline, ranked plans, rejections, fusion routes and distance to the roofline."""
    config = settings.load(url)
    with open_library(config) as library:
        target_id = choose_target(named_target(config, target, pool), [known.id for known in library.targets()])
        if not as_json:
            print(f"target {target_id}" + (" (NumPy on the CPU, not a GPU)" if target_id == "cpu" else ""))
        for explanation in explanations(library, target_id, workload, queue_url_of(config), note):
            if as_json:
                print_json(explanation.as_json())
            else:
                print("", *map(printable, explanation_lines(explanation)), sep="\n")
