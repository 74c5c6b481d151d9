"""`pretune export` and `pretune import`: plans to and from a file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from pretune import settings
from pretune.cache.atomic import replacing
from pretune.cache.library import PlanReader, describe_store, open_library, open_store
from pretune.cache.signing import Keyring
from pretune.cache.snapshot import Snapshot
from pretune.cache.transfer import check_snapshot, copy_plans, export_snapshot
from pretune.cli import options
from pretune.cli.common import choose_target, named_targets, note, print_json, require_known
from pretune.cli.coverage import coverage, parse_coverage, require_coverage
from pretune.cli.workload_options import takes_optional_workload
from pretune.ops.gemm.tunableop_export import write_tunableop
from pretune.schema.errors import BadInput, PretuneError
from pretune.schema.record import Record
from pretune.workloads import Workload

_EMPTY = "Warning: {} holds no record, so every lookup in it will miss. --min-coverage refuses such an export."
_LEFT_OUT = {
    "absent": "not tuned",
    "damaged": "damaged",
    "newer": "in a later release's format",
    "untrusted": "not signed by a trusted key",
}


@takes_optional_workload
def export(
    workload: Workload | None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")],
    format: Annotated[
        Literal["snapshot", "tunableop"],
        typer.Option(case_sensitive=False, help="tunableop is a CSV of one target's cuBLASLt winners, for PyTorch."),
    ] = "snapshot",
    target: options.Targets = None,
    pool: options.Pools = None,
    min_coverage: options.MinCoverage = None,
    url: options.Url = None,
    json: options.Json = False,
) -> None:
    """Write plans to a file: a workload's, or all of them."""
    config, least = settings.load(url), parse_coverage(min_coverage)
    if least is not None and workload is None:
        raise BadInput("--min-coverage needs a workload, whose calls it counts")
    target_ids = named_targets(config, target, pool)
    with open_library(config) as library:
        known = [each.id for each in library.targets()]
        for target_id in target_ids:
            require_known(target_id, known)
        if not known:
            raise PretuneError("there are no plans to export: run `pretune tune`, or set PRETUNE_URL")
        if format == "tunableop":
            if len(target_ids) > 1:
                raise BadInput("a TunableOp file holds one target's plans: give --target once")
            target_ids = [choose_target(next(iter(target_ids), None), known)]
        if workload is not None and least is not None:
            for target_id in target_ids or known:
                require_coverage(coverage(workload, library.answers(target_id, workload.problems)), least, target_id)
        for target_id in target_ids:  # a backup of everything says nothing of a target's use
            library.note_use(target_id)
        keys = {each: library.keys_of(each, workload.problems) for each in target_ids or known} if workload else None
        if format == "snapshot":
            summary, line = _write_snapshot(library, output, target_ids or known, keys)
        else:
            summary, line = _write_tunableop(library, output, target_ids[0], keys[target_ids[0]] if keys else None)
    if json:
        print_json({"file": str(output), **summary})
    else:
        print(line)


def _write_snapshot(
    library: PlanReader, path: Path, target_ids: Sequence[str], keys: Mapping[str, Sequence[str]] | None
) -> tuple[dict[str, Any], str]:
    written, left_out = export_snapshot(library, path, target_ids, keys)
    _note_left_out(left_out)
    if not written.records:
        note(_EMPTY.format(path))
    line = f"Wrote {written.records} records to {path}, digest {written.digest}"
    return {**written._asdict(), "targets": target_ids, "left_out": dict(left_out)}, line


def _note_left_out(left_out: Mapping[str, int]) -> None:
    for reason, count in left_out.items():
        note(f"Left out, as {_LEFT_OUT[reason]}: {count}")


def _write_tunableop(
    library: PlanReader, path: Path, target_id: str, keys: Sequence[str] | None
) -> tuple[dict[str, Any], str]:
    results = library.by_key(target_id, library.keys(target_id) if keys is None else keys)
    records = [found for _, found in results if isinstance(found, Record)]
    with replacing(path) as file:
        notes = write_tunableop(records, file)
    note("\n".join(notes))
    return {"targets": [target_id]}, f"Wrote {path}"


def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A snapshot from `pretune export`.")],
    replace: Annotated[bool, typer.Option("--replace", help="Replace the records that the cache has.")] = False,
    url: options.Url = None,
    json: options.Json = False,
) -> None:
    """Load a snapshot's plans and bans. A damaged snapshot changes nothing."""
    config = settings.load(url)
    with Snapshot(file) as snapshot:
        check_snapshot(snapshot)
        snapshot.keyring = Keyring.to_read(config)
        with open_store(config) as store:
            outcomes = copy_plans(snapshot, store, replace=replace)
    left_out = {reason: outcomes[reason] for reason in _LEFT_OUT if outcomes[reason]}
    _note_left_out(left_out)
    if json:
        counts = {name: outcomes[name] for name in ("stored", "kept", "banned")}
        print_json({"digest": snapshot.digest, **counts, "left_out": left_out})
        return
    print(f"Imported {outcomes['stored']} records into {describe_store(config)}")
    if outcomes["kept"]:
        print(f"Kept {outcomes['kept']} that were there already; --replace would replace them")
    if outcomes["banned"]:
        print(f"Left out {outcomes['banned']} whose plans are all banned")
