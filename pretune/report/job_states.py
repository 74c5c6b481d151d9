"""What the fleet's queue knows of problems that have no record."""

from collections.abc import Sequence

from pretune.cache.reading import batches
from pretune.report.results import Result
from pretune.schema.problem import Problem, problem_key
from pretune.settings import Settings


def queue_url_of(config: Settings) -> str | None:
    """The URL of the fleet's queue, or None where plans come from a home or a snapshot."""
    return config.broker_url if config.url else None


def add_job_states(
    queue_url: str | None, target_id: str, problems: Sequence[Problem], results: Sequence[Result]
) -> None:
    """Set the status of untuned results whose jobs are queued, running or failed."""
    untuned = [(problem, result) for problem, result in zip(problems, results, strict=True) if not result.is_tuned]
    if not queue_url or not untuned:
        return
    from pretune.cache.connection import connect
    from pretune.jobs.store import JobStore

    with connect(queue_url) as client:
        jobs = JobStore(client, target_id)
        for batch in batches(untuned):
            states = jobs.states([problem_key(problem) for problem, _ in batch])
            for (_, result), state in zip(batch, states, strict=True):
                if isinstance(state, str):
                    result.status = state
                elif state is not None:
                    result.status, result.detail = "failed", f"{state.reason}: {state.detail}"


def failed_problems(queue_url: str | None, target_id: str) -> list[Problem]:
    if not queue_url:
        return []
    from pretune.cache.connection import connect
    from pretune.jobs.store import JobStore

    with connect(queue_url) as client:
        jobs = JobStore(client, target_id)
        return [spec.problem for keys in batches(jobs.keys("failed")) for spec in jobs.specs(keys) if spec]
