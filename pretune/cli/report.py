"""`pretune report`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from pretune import settings
from pretune.cache.atomic import replacing
from pretune.cache.library import open_library
from pretune.cli import options
from pretune.cli.common import choose_target, named_targets, note
from pretune.cli.workload_options import takes_optional_workload
from pretune.report.csv_report import render_csv
from pretune.report.findings import Findings, gather
from pretune.report.job_states import queue_url_of
from pretune.report.page import render_page
from pretune.report.summary import summarize
from pretune.schema.errors import BadInput
from pretune.workloads import Workload

FORMATS: dict[str, Callable[[Findings], str]] = {
    "html": render_page,
    "csv": render_csv,
    "json": lambda findings: msgspec.json.encode(findings).decode() + "\n",
}


@takes_optional_workload
def report(
    workload: Workload | None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: report.html. - is standard output.")
    ] = None,
    kind: Annotated[
        str | None, typer.Option("--format", metavar="html|csv|json", help="Default: by FILE's ending.")
    ] = None,
    targets: Annotated[
        list[str] | None, typer.Option("--target", metavar="ID", help="A target id. Give two to compare them.")
    ] = None,
    pools: options.Pools = None,
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """Write what tuning gained, for a workload or for everything that is tuned."""
    config = settings.load(url)
    kind, output = _destination("json" if as_json else kind, output)
    for source in (*(workload.sources if workload else ()), config.snapshot or ""):
        if output and output.exists() and Path(source).is_file() and output.samefile(source):
            raise BadInput(f"{output} is an input of this report; write it to another file")
    with open_library(config) as library:
        target_ids = _targets(named_targets(config, targets, pools), [known.id for known in library.targets()])
        findings = gather(library, target_ids, workload, queue_url_of(config))
    text = FORMATS[kind](findings)
    if output is None:
        sys.stdout.buffer.write(text.encode())
        return
    with replacing(output) as file:
        # Excel takes a CSV file for UTF-8 only if it is marked so.
        file.write(text.encode("utf-8-sig" if kind == "csv" and not text.isascii() else "utf-8"))
    headline, sentences, caveats = summarize(findings.totals[0], of_workload=workload is not None)
    note("\n".join([f"{headline}.", *sentences, *caveats, f"Wrote {output}"]))


def _destination(kind: str | None, output: Path | None) -> tuple[str, Path | None]:
    ending = output.suffix.lower().lstrip(".") if output and str(output) != "-" else "html"
    chosen = (kind or {"htm": "html"}.get(ending, ending)).lower()
    if kind and chosen not in FORMATS:
        raise BadInput(f"--format is html, csv or json, not {kind!r}")
    if chosen not in FORMATS:
        raise BadInput(f"cannot tell the format of {output}: end it in .html, .csv or .json, or give --format")
    if output is None:
        return chosen, Path("report.html") if chosen == "html" else None
    return chosen, None if str(output) == "-" else output


def _targets(given: list[str], known: list[str]) -> list[str]:
    chosen = given or [choose_target(None, known)]
    if len(chosen) > 2:
        raise BadInput("a report compares two targets at most")
    if unknown := [each for each in chosen if each not in known]:
        raise BadInput(f"there is nothing for target {unknown[0]}; known targets: {', '.join(known) or 'none'}")
    return chosen
