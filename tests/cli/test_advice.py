"""What `pretune try` advises after each verdict."""

import pytest

from pretune.cli.advice import next_step, notes_on
from pretune.programs.comparison import ProgramComparison
from pretune.programs.differences import Difference
from pretune.report.step_time import Part, StepTime

PARTLY_TUNED = StepTime(Part(58, 22.7), Part(15, 1.9), Part(27, 0.8), 7.5, 8.5)


@pytest.mark.parametrize(
    ("verdict", "command"), [("faster", "run"), ("within the noise", "tune"), ("slower", "explain")]
)
def test_a_step_that_got_slower_is_explained_and_not_tuned_further(verdict, command):
    result = ProgramComparison("SGD", 1, True, Difference(1, 1, 1, (1, 1), 8, verdict), None, None, 0, 0, {}, [])
    assert next_step(result, PARTLY_TUNED, [])[1] == command
    assert ["waits for the host" in note for note in notes_on(result, PARTLY_TUNED, [])] == [True] * (
        verdict == "slower"
    )
