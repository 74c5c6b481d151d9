"""Run cases with pretune off and with a plan forced for every problem, and list how the two differ."""

import os
import random
import time
import warnings
from collections import Counter
from functools import cache, partial
from itertools import zip_longest
from typing import NamedTuple

import torch

import pretune.torch
from pretune import CacheWarning
from pretune.schema.calls import Strided, looks_channels_last
from pretune.schema.plan import describe_plan
from pretune.schema.problem import describe_problem
from pretune.torch import control
from tests.support.forced_plans import forced, rejection
from tests.support.opinfo_cases import plain_cases, varied_cases
from tests.support.pytorch import recorded, through_gates_alone
from tests.support.tuning import keep

# A result may be off by TIMES_PYTORCHS what PyTorch's is, and by this share of its terms' size, since PyTorch may be
# lucky or not use TF32. Sums in the two wide types are rounded at each term.
ROUNDING = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2**-19, torch.float64: 2**-47}
TF32_ROUNDING, TIMES_PYTORCHS = 2**-10, 4
MOST_VERIFIED = 12  # plans in one check, since each takes up to a second


class Report(NamedTuple):
    mismatches: list[str]
    served: Counter  # calls, by operator
    notes: list[str]


class Found(NamedTuple):
    """A tensor that a run gave."""

    form: tuple  # shape, dtype, device and whether it requires a gradient
    strides: tuple
    values: torch.Tensor  # flat, in float64, on the CPU


def check_part(device, source, part, environment, quick=None):
    """Part 0 has the plain cases, and the others the varied ones, or `quick` of those of all parts. Give it a process
    of its own: importing the samples changes global settings, and a plan's fault ends a CUDA context."""
    os.environ.update(environment)
    torch.set_num_threads(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", CacheWarning)
        if part and quick:
            cases = random.Random(0).sample(varied_cases(source._replace(parts=1), 0, quick), quick)
        else:
            cases = varied_cases(source, part - 1) if part else plain_cases(source)
            cases = random.Random(0).sample(cases, source.most) if part and source.most else cases
        return check(device, source, cases)


def check(device, source, cases):
    began = time.monotonic()
    theirs = _outcomes(cases, device)
    _, problems = recorded(device, lambda: [case.run(device) for case in cases])
    results = {problem: tuned for problem in problems if (tuned := forced(device, problem))}
    mismatches, notes = [], [f"{len(cases)} cases, {len(problems)} problems, {len(results)} plans"]
    problems_of = cache(lambda place: recorded(device, partial(cases[place].run, device))[1].keys() & results.keys())

    def plan_of(problem):
        return results[problem].record.plans[0].plan

    def differing():
        with warnings.catch_warnings(record=True) as warned:
            ours, served = _served(device, cases, results.values(), source.gated)
        mismatches.extend(str(each.message) for each in warned)
        notes.append(f"{pretune.torch.stats()}, {dict(served)}")
        found = (list(_differences(source, *each)) for each in zip(cases, ours, theirs, strict=True))
        return {place: lines for place, lines in enumerate(found) if lines}, served

    try:
        wrong, served = differing()
    except Exception as error:
        error.add_note("\n".join(f"{describe_problem(each)}: {describe_plan(plan_of(each))}" for each in results))
        raise
    # No worker would store a plan that fails verification, as some of the libraries' do. Those get a second draw.
    suspects = dict.fromkeys(each for place in wrong if "is off" in str(wrong[place]) for each in problems_of(place))
    rejected = {each: why for each in list(suspects)[:MOST_VERIFIED] if (why := rejection(device, results[each]))}
    for problem, why in rejected.items():
        notes.append(f"rejected for {describe_problem(problem)}: {describe_plan(plan_of(problem))}: {why}")
        results[problem] = forced(device, problem, [plan_of(problem)]) or results[problem]
    wrong, served = differing() if rejected else (wrong, served)
    for place, lines in wrong.items():
        plans = [f"{describe_problem(each)}: {describe_plan(plan_of(each))}" for each in problems_of(place)]
        mismatches.append("\n    ".join([str(cases[place]), *lines, *plans]))
    return Report(mismatches, served, [*notes, f"{time.monotonic() - began:.1f} s"])


def _served(device, cases, results, gated):
    keep(*results)
    pretune.torch.enable(device=device, hand_back=False)
    try:
        if gated:
            through_gates_alone()
        outcomes = _outcomes(cases, device)
        served = Counter()
        for operator in control.current.operators.values():  # attention has two
            served[operator.counter.name] += sum(route.served for route in operator.routes.values())
        return outcomes, +served
    finally:
        pretune.torch.disable()


def _outcomes(cases, device, **options):
    """For each case, its stages. All values come from the device at once, since each wait for a shared GPU is long."""
    runs = [case.run(device, **options) for case in cases]
    tensors = [it for run in runs for stage in run.values() for it in stage if isinstance(it, torch.Tensor)]
    flat = torch.cat([each.detach().to(device, torch.float64).flatten() for each in tensors]).cpu()
    values = iter(flat.split([each.numel() for each in tensors]))

    def found(it):
        form = None if it is None else (list(it.shape), it.dtype, it.device.type, it.requires_grad)
        return form and Found(form, it.stride(), next(values))

    return [{name: it if name == "error" else [*map(found, it)] for name, it in run.items()} for run in runs]


def _differences(source, case, ours, theirs):
    errors = [each.get("error", "no error") for each in (ours, theirs)]
    if source.own_gradients and "gradients" in ours:
        errors = [each.partition(":")[0] for each in errors]
    if errors[0] != errors[1] or ours.keys() != theirs.keys():
        yield f"after {list(ours)[:-1]}: {errors[0]}, for PyTorch's after {list(theirs)[:-1]}: {errors[1]}"
    exact = cache(lambda absolute: _outcomes([case], "cpu", dtype=torch.float64, absolute=absolute)[0])
    for stage in (stage for stage in theirs if stage != "error" and stage in ours):
        for place, (mine, right) in enumerate(zip_longest(ours[stage], theirs[stage])):
            if (mine and mine.form) != (right and right.form):
                yield f"{stage}[{place}] is {mine and mine.form}, for PyTorch's {right and right.form}"
            if not (mine and right and mine.form == right.form):
                continue
            if _layout(mine, stage) != _layout(right, stage) and not (source.own_gradients and "gradients" in stage):
                yield f"{stage}[{place}] of {mine.form[0]} has strides {mine.strides}, for PyTorch's {right.strides}"
            differs = (mine.values != right.values) & ~(mine.values.isnan() & right.values.isnan())
            if differs.any():
                # PyTorch has no float64 form of an FP8 call, so there its own result stands in.
                true, terms = (exact(absolute).get(stage, theirs[stage]) for absolute in (False, True))
                sized = [*true, *terms, *theirs["results"]] if source.compound else [true[place], terms[place]]
                rounding = ROUNDING.get(right.form[1], 0)
                rounding = TF32_ROUNDING if rounding and case.dtype == "tf32" else rounding
                error = float((mine.values - true[place].values)[differs].abs().nan_to_num(torch.inf, torch.inf).max())
                pytorchs = _largest(right.values - true[place].values)
                allowed = TIMES_PYTORCHS * pytorchs + 2 * rounding * max(_largest(it.values) for it in sized if it)
                if error > allowed:
                    yield f"{stage}[{place}] is off by {error:.3g}, PyTorch's by {pytorchs:.3g}; {allowed:.3g} is fair"


def _largest(values):
    return float(values.nan_to_num(0, 0, 0).abs().max()) if len(values) else 0.0


def _layout(found, stage):
    """The stride of an axis of one element matters only in a result, by which later layers choose their layout."""
    shape = found.form[0]
    last = stage == "results" and len(shape) in (4, 5) and looks_channels_last(Strided(shape, found.strides))
    return [stride for size, stride in zip(shape, found.strides, strict=True) if size > 1], last
