"""A target's totals in a few sentences, for the top of the page and the foot of `tune`'s table."""

from collections.abc import Iterator
from typing import NamedTuple

from pretune.report.totals import Totals
from pretune.report.units import counted, duration, share


class Summary(NamedTuple):
    headline: str  # how many problems are tuned, and the gain if it was measured for the whole workload
    sentences: list[str]
    caveats: list[str]


def summarize(totals: Totals, *, of_workload: bool) -> Summary:
    problems = sum(totals.statuses.values())
    if not totals.problems:
        return Summary(
            "Nothing is tuned yet", [f"None of the {problems:,} problems has a plan on {totals.target}."], []
        )
    whole = totals.problems == problems
    headline = f"{'' if whole else f'{totals.problems:,} of '}{counted(problems, 'problem')} tuned"
    if of_workload and whole and problems > 1:
        headline = f"All {headline}"
    if not totals.measured.problems:
        headline += ", gain not measured"
    elif of_workload and totals.measured.problems == problems:
        saving = f"{duration(abs(totals.saved_us))} {'saved' if totals.saved_us >= 0 else 'lost'} per step"
        headline += f": {saving}" if totals.per_step else f": kernels at {totals.speedup:.2f}x"
    return Summary(headline, list(_sentences(totals, problems, of_workload)), list(_caveats(totals)))


def _sentences(totals: Totals, problems: int, of_workload: bool) -> Iterator[str]:
    gain = totals.measured if totals.measured.problems else totals  # never mix real baselines with heuristics in a sum
    if of_workload and totals.problems < problems:
        calls, work = share(totals.tuned_calls, totals.calls), share(totals.tuned_flops, totals.flops)
        yield f"That is {calls} of the workload's calls, and {work} of its arithmetic."
    one = gain.problems == 1
    kind = "tuned" if gain.problems == totals.problems else "measured"
    subject = ("It" if one else "They") if gain.problems == problems else f"The {gain.problems:,} {kind} alone"
    span = " per step" if totals.per_step else " over all counted calls" if of_workload else " at one call each"
    against = "without pretune" if totals.measured.problems else "with pretune's own heuristic"
    yield (
        f"{subject} take{'s' * one} {duration(gain.served_us)}{span}, against {duration(gain.baseline_us)} {against} "
        f"({gain.speedup or 1:.2f}x; geometric mean {gain.geomean_speedup or 1:.2f}x)."
    )
    if totals.measured.problems:
        names = (name if len(totals.baselines) == 1 else f"{name} for {n:,}" for name, n in totals.baselines.items())
        yield f"The baseline is {', '.join(names)}."
    if totals.builds_saved_us:
        yield f"Stored plans also save each process {duration(totals.builds_saved_us)} of compiling."
    if unserved := totals.problems - totals.served:
        yield f"For {counted(unserved, 'tuned problem')} no plan is served, and the baseline runs."


def _caveats(totals: Totals) -> Iterator[str]:
    if unmeasured := totals.problems - totals.measured.problems:
        use = "are left out of the sums" if totals.measured.problems else "are not gains that a program would see"
        yield (
            f"No baseline was measured for {counted(unmeasured, 'problem')}. Speedups over the heuristic only {use}: "
            "`pretune tune` completes such records."
        )
    if totals.wrong_baselines:
        yield (
            f"The baseline was proved wrong for {counted(totals.wrong_baselines, 'problem')}. "
            "There a verified plan is served even if it is slower."
        )
    if held := totals.held_back:
        yield (
            f"The workspace limit holds back a faster plan for {counted(held.problems, 'problem')}: "
            f"`pretune run {held.option}` would save {duration(held.saved_us)} more{' per step' * totals.per_step}."
        )
