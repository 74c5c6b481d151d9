"""`pretune try`: record, tune and compare in one start of a program."""

import hashlib
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.table import Column, Table

from pretune import settings
from pretune.backends.devices import list_gpus
from pretune.cache.library import describe_store, open_library, open_store
from pretune.cli import options
from pretune.cli.advice import next_step, notes_on
from pretune.cli.common import note, out, print_json
from pretune.cli.compare import show_times
from pretune.cli.devices import devices_or_refusal
from pretune.cli.local_workers import for_tuning, local_workers
from pretune.cli.options import parse_budget
from pretune.producer.budget import Calls
from pretune.producer.estimate import Estimator
from pretune.producer.submit import Order
from pretune.programs.comparison import STANDARD_ERROR, Pace, Start, summarize, wait_for_reports, why_untimed
from pretune.programs.handover import Orders
from pretune.programs.program import RunningProgram, UserProgram, started
from pretune.programs.recording import collect, write_recording
from pretune.report.step_time import StepTime, step_time
from pretune.report.units import counted, share
from pretune.schema.errors import BadInput, PretuneError
from pretune.schema.text import printable
from pretune.worker.device.process import DeviceName
from pretune.worker.job_list import JobList
from pretune.workloads import Workload, read_workloads
from pretune.workloads.ranges import to_tune

LITTLE = 0.03  # of a step
_SPARE_S = 30  # beyond the budget, for starting the workers and waiting for a busy GPU


def try_(
    command: options.Command,
    budget: Annotated[str, typer.Option(metavar="TIME", help="How long to tune, such as 60s or 5m.")] = "2m",
    effort: options.SearchEffort = None,
    rounds: options.Rounds = Pace.rounds,
    turn_steps: options.TurnSteps = Pace.turn_steps,
    device: options.TensorDevice = "cuda",
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """Find what a PyTorch program gains: record it, tune, and time it both ways. It is started once, and killed."""
    config, order = settings.load(url), Order(effort or "standard", retry_failed=True, budget_s=parse_budget(budget))
    if config.snapshot:
        raise BadInput("PRETUNE_SNAPSHOT is set, so the program would not see new plans: unset it")
    devices = devices_or_refusal(["cpu"] if device == "cpu" else None)
    with open_store(config := for_tuning(config)):  # an error now is better than one after the program's start
        path = _recording_path(config.home, command)
    schedule = Pace(rounds=rounds, turn_steps=turn_steps).around_tuning()
    note(
        f"pretune: starting the program, to hold it after {schedule.warmup} steps and end it after {schedule.steps + 1}"
    )
    program, orders = UserProgram(command, {"device": device}, url), Orders(record=True, schedule=schedule)
    with started(program, orders, stdout=STANDARD_ERROR) as running:
        reports, held = wait_for_reports(running, needs_steps=False)
        if not (recorded := collect(running.folder)).calls:
            raise PretuneError(f"the program made no call on {device} that pretune can tune")
        write_recording(recorded, path)
        workload = read_workloads([str(path)])
        if not (resumes := held and not any(report.cannot_switch for report in reports)):
            running.end()
        jobs = _tune(config, _in_use(devices, reports), workload, order, running, reports)
        if resumes:
            note("pretune: timing the program with and without the plans")
            running.resume()
            reports, _ = wait_for_reports(running)
    with open_library(config) as plans:
        profiled = next((report.device_time for report in reports if report.device_time), None)
        parts = step_time(plans, jobs.submission.target_id, workload, profiled)

    result, failures = summarize(reports), jobs.failures.values()
    notes = [f"No step was timed, since {why_untimed(reports)}."] if not result.step else []
    if result.step and not result.calls["served"]:
        result, notes = msgspec.structs.replace(result, step=None), ["No call was served, so the steps are PyTorch's."]
    result = msgspec.structs.replace(result, notes=notes + notes_on(result, parts, failures))
    flags = [*(["--device", "cpu"] if device == "cpu" else []), *(["--url", "URL"] if url else [])]
    why, name = next_step(result, parts, failures)
    words = {
        "tune": ["tune", str(path), *flags],
        "run": ["run", *flags, "--", *command],
        "compare": ["compare", "--starts", "3", *flags, "--", *command],
        "explain": ["explain", str(path), *flags[-2:] * bool(url)],
    }[name]
    next_command = shlex.join(["pretune", *words])
    if as_json:
        more = {"gpu_time": parts if recorded.stepping else None, "workload": str(path), "next": next_command}
        return print_json(msgspec.structs.asdict(result) | more)
    show_times(result)
    _show_parts(parts, "CPU" if device == "cpu" else "GPU", per_step=bool(recorded.stepping))
    print(f"The plans are in {describe_store(config)}, and the recording is {path}")
    print(f"{why}:\n    {printable(next_command)}")


def _recording_path(home: Path, command: Sequence[str]) -> Path:
    digest = hashlib.sha256(repr((Path.cwd(), list(command))).encode()).hexdigest()
    return home / "recordings" / f"{digest[:8]}.jsonl"


def _in_use(devices: list[DeviceName], reports: Start) -> list[DeviceName]:
    """Other GPUs may be someone else's."""
    uuids = {uuid for report in reports for uuid in report.gpus}
    if uuids and devices != ["cpu"]:
        return [gpu.index for gpu in list_gpus() if gpu.uuid in uuids] or devices[:1]
    return devices[:1]


def _tune(
    config: settings.Settings,
    devices: list[DeviceName],
    workload: Workload,
    order: Order,
    running: RunningProgram,
    reports: Start,
) -> JobList:
    """Returns the jobs of the first GPU model."""
    budget_s, step_ms = order.budget_s or 0, max(report.warm_step_ms for report in reports)
    note(f"pretune: {counted(len(workload.items), 'problem')} recorded; tuning for up to {budget_s:g} s")

    def calls_of(target_id: str, _: str) -> Calls:
        with workers.open_plans() as plans:
            estimator = Estimator.of(plans, target_id)
        times = ((calls, *estimator.likely_and_least_us(problem)) for problem, calls in workload.calls.items())
        if (gain_ms := sum(calls * (likely - least) for calls, likely, least in times) / 1e3) < LITTLE * step_ms:
            note(f"pretune: little can be gained: faster kernels may save {gain_ms:.2g} ms of a {step_ms:,.1f} ms step")
        return to_tune(workload).calls

    def is_late() -> bool:
        if running.interrupted_by:
            note("Interrupted. The finished plans are kept.")
            raise KeyboardInterrupt
        return time.monotonic() > deadline

    deadline = time.monotonic() + budget_s + _SPARE_S
    with local_workers(config, devices, beside_program=True) as workers:
        return workers.tune(calls_of, replace(order, budget_s=budget_s * len(devices)), is_late)[0]


def _show_parts(parts: StepTime, unit: str, *, per_step: bool) -> None:
    named = {"made faster": parts.made_faster, "at its limit already": parts.at_limit, "not tuned yet": parts.not_tuned}
    whole_ms = sum(part.ms for part in named.values()) + (parts.not_covered_ms or 0)
    heading = f"{unit} time of {'a step' if per_step else 'the run'}, without pretune"
    table = Table(heading, Column(justify="right"), Column(justify="right"), "", box=None, pad_edge=False)
    for name, part in named.items():
        saved = f", saving {parts.saved_ms:,.3f} ms" if part is parts.made_faster and part.problems else ""
        table.add_row(name, f"{part.ms:,.3f} ms", share(part.ms, whole_ms), counted(part.problems, "problem") + saved)
    if (rest_ms := parts.not_covered_ms) is not None:
        table.add_row(
            "not covered",
            f"{rest_ms:,.3f} ms",
            share(rest_ms, whole_ms),
            "other operators, and the kernels that torch.compile generates",
        )
    out.print("", table, "", sep="\n")
