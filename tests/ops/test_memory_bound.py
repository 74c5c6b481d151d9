"""Norms, resizing, adaptive pooling and cross entropy: plans, references and baselines agree with PyTorch."""

from contextlib import ExitStack

import pytest

from pretune.ops import planner
from pretune.schema.record import Policy
from pretune.search.baseline import pytorch_runner
from pretune.search.contract import SearchOptions
from pretune.search.measure.arena import Arena
from pretune.search.screen import Screen
from pretune.search.verify import Verifier
from tests.support import arrays, memory_bound
from tests.support.programs import need_module
from tests.support.tuning import profiler_on

pytestmark = [
    pytest.mark.parametrize("device", arrays.DEVICES),
    pytest.mark.parametrize("op", memory_bound.OPS),
    pytest.mark.parametrize("first", range(0, 40, 10)),
]


def test_the_default_plan_is_right_and_the_verifier_passes_it_and_pytorchs_call(device, op, first, monkeypatch):
    need_module("torch")
    import torch

    profiler = profiler_on(device)
    monkeypatch.setattr(profiler, "pytorch", torch.__version__)
    for seed in range(first, first + 10):
        problem = memory_bound.random_problem(op, seed)
        print(problem)
        built = next(planner.defaults(profiler.backend, problem, Policy())).executable
        inputs = memory_bound.random_inputs(problem)
        memory_bound.check(problem, inputs, arrays.launch(device, problem, built, inputs))
        with Arena(profiler, problem) as arena:
            verifier = Verifier(arena, list)
            assert all(verifier.verify("tested", built))
            arena.lay_out(strict=False)
            screen = Screen(arena, SearchOptions(), lambda step: None)
            with ExitStack() as stack:
                runner = pytorch_runner(screen, stack)
                assert runner or device == "cpu" or not screen.last_rejection.startswith("PyTorch")
                if runner:
                    runner.check(screen, verifier)
                    assert not runner.wrong or (op == "resize" and problem.dtype != "f32")  # it sums in 16 bits
