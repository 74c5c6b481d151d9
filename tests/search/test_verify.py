"""Verification passes right plans, and rejects each way of being wrong."""

import numpy as np
import pytest
from msgspec.structs import replace

from pretune.backends.interface import Executable
from pretune.ops import planner, reference, table
from pretune.schema.conv import Conv
from pretune.schema.dtypes import itemsize, numpy_dtype
from pretune.schema.errors import PlanError
from pretune.schema.gemm import Gemm
from pretune.schema.record import Policy
from pretune.search.measure.arena import Arena
from pretune.search.verify import Rejected, Verifier
from tests.support.arrays import DEVICES
from tests.support.cases import MATRICES, PLAIN, random_problem
from tests.support.tuning import profiler_on

pytestmark = pytest.mark.parametrize("device", DEVICES)

LARGE = Gemm(dtype="bf16", m=512, n=384, k=64)
LARGE_CONV = Conv(dtype="f16", input=(4, 8, 40, 40), weight=(16, 8, 3, 3), padding=1, layout="channels_last")


class Spoiled(Executable):
    """A right plan, followed by some damage."""

    def __init__(self, right, damage):
        self.right, self.damage, self.workspace_bytes = right, damage, right.workspace_bytes

    def launch(self, pointers, workspace, stream):
        self.right.launch(pointers, workspace, stream)
        self.damage(pointers, workspace)


def verify(device, problem, damage=None, *, run_as=None, witness_damage=None, may_spread=False):
    profiler = profiler_on(device)
    right = next(planner.defaults(profiler.backend, problem, Policy())).executable
    tested = next(planner.defaults(profiler.backend, run_as, Policy())).executable if run_as else right
    with Arena(profiler, problem) as arena:
        witness = Spoiled(right, witness_damage) if witness_damage else right
        verifier = Verifier(arena, lambda: [("witness", witness)])
        verifier.witness_for("tested")
        return verifier.verify("tested", Spoiled(tested, damage) if damage else tested, may_spread=may_spread)


def overwrite(device, problem, name, offset, value):
    """Damage that sets one element of an operand."""
    index, operand = next((index, each) for index, each in enumerate(problem.operands()) if each.name == name)
    element = operand._replace(shape=(1,), strides=(1,))
    values = np.array([value], numpy_dtype(operand.dtype))
    return lambda pointers, _: profiler_on(device).fill(
        pointers[index] + offset * itemsize(operand.dtype), element, values
    )


def unsampled_offset(device, problem):
    result = problem.result
    sampled = table.reference(problem.op)(profiler_on(device), problem).points()
    point = np.setdiff1d(np.arange(result.size // 2, result.size), sampled)[:1]
    return int(reference.offsets_of(result, np.unravel_index(point, result.shape))[0])


def reason(*arguments, **options):
    with pytest.raises(Rejected) as caught:
        verify(*arguments, **options)
    return caught.value.reason


@pytest.mark.parametrize("first", range(2000, 2120, 20))
def test_default_plans_of_random_problems_pass(device, first):
    for problem in map(random_problem, range(first, first + (20 if device == "cpu" else 10))):
        verdict = verify(device, problem, may_spread=device != "cpu")  # some of cuDNN's own choices do
        assert verdict.repeatable or device != "cpu", problem


@pytest.mark.parametrize("problem", [MATRICES, PLAIN, replace(MATRICES, dtype="f32", accumulate=True)])
def test_one_wrong_element_of_a_small_result(device, problem):
    assert reason(device, problem, overwrite(device, problem, problem.result.name, 1234, 9.0)) == "wrong"


@pytest.mark.parametrize("problem", [LARGE, LARGE_CONV, replace(LARGE, ldd=400, accumulate=True)])
def test_one_wrong_element_that_sampling_misses(device, problem):
    damage = overwrite(device, problem, problem.result.name, unsampled_offset(device, problem), 9.0)
    assert reason(device, problem, damage) == "wrong"


def test_a_wrong_witness_does_not_condemn_a_right_plan(device):
    damage = overwrite(device, LARGE, "d", unsampled_offset(device, LARGE), 9.0)
    assert verify(device, LARGE, witness_damage=damage).repeatable


@pytest.mark.parametrize("problem", [replace(MATRICES, epilogue="relu"), replace(PLAIN, bias=True, activation="relu")])
def test_an_activation_that_turns_nan_into_zero(device, problem):
    def as_a_maximum(pointers, workspace):
        profiler = profiler_on(device)
        for offset in profiler.suspects(pointers[2], pointers[2], problem.result, 0, 0)[:8]:
            if np.isnan(profiler.gather(pointers[2], problem.result.dtype, np.array([offset]))):
                overwrite(device, problem, problem.result.name, int(offset), 0.0)(pointers, workspace)

    with pytest.raises(Rejected, match=r"turns \d+ NaNs into numbers"):
        verify(device, problem, as_a_maximum)


def test_output_left_unwritten(device):
    assert reason(device, LARGE, run_as=replace(LARGE, m=511)) == "unwritten"


@pytest.mark.parametrize("offset", [-1, 48 * 80, 48 * 80 + 20000])
def test_a_write_out_of_bounds(device, offset):
    assert reason(device, MATRICES, overwrite(device, MATRICES, "d", offset, 0.0)) == "out_of_bounds"


def test_a_write_between_the_rows(device):
    problem = replace(MATRICES, ldd=88)
    assert reason(device, problem, overwrite(device, problem, "d", 81, 0.0)) == "out_of_bounds"


def test_a_write_past_the_workspace(device):
    byte = MATRICES.operands()[0]._replace(dtype="u8", shape=(1,), strides=(1,))

    def damage(pointers, workspace):
        profiler_on(device).fill(workspace - 1, byte, np.zeros(1, np.uint8))

    assert reason(device, MATRICES, damage) == "out_of_bounds"


def test_a_changed_input(device):
    assert reason(device, MATRICES, overwrite(device, MATRICES, "b", 7, 3.0)) == "input_changed"


@pytest.mark.parametrize(
    ("epilogue", "name", "value"), [("gelu_aux", "aux", 9.0), ("relu_aux", "aux", 0x5A), ("bgradb", "bias_grad", 99.0)]
)
def test_a_wrong_second_output(device, epilogue, name, value):
    problem = replace(MATRICES, epilogue=epilogue)
    assert reason(device, problem, overwrite(device, problem, name, 3, value)) == "wrong"


def test_a_sum_that_stops_one_term_short(device):
    problem = Gemm(dtype="bf16", m=64, n=64, k=2048)
    assert reason(device, problem, run_as=replace(problem, k=2047, lda=2048)) == "wrong"


def test_a_failed_launch(device):
    def damage(pointers, workspace):
        raise PlanError("refused")

    assert reason(device, MATRICES, damage) == "launch_failed"


def test_tf32_does_not_pass_for_f32(device):
    if device == "cpu":
        pytest.skip("NumPy has no TF32")
    problem = Gemm(dtype="f32", m=256, n=256, k=512, trans_b=True)
    assert reason(device, problem, run_as=replace(problem, dtype="tf32")) == "wrong"
