"""Which launches are recorded, and for how long. Real graphs are tested in tests/torch/eager/test_replays.py."""

from types import SimpleNamespace

import pytest

from pretune.backends.interface import CapturedGraph, Executable
from pretune.runtime import replays
from pretune.schema.errors import PlanError


class Logged(Executable):
    def __init__(self):
        self.launches = []

    def launch(self, pointers, workspace, stream):
        self.launches.append((tuple(pointers), workspace, stream))


class Deferred(CapturedGraph):
    closed = False

    def __init__(self, *arguments):
        self.executable, self.pointers, self.workspace = arguments

    def launch(self, stream):
        assert not self.closed
        self.executable.launch(self.pointers, self.workspace, stream)

    def close(self):
        self.closed = True


@pytest.fixture
def world(monkeypatch):
    """A clock, and a back end whose recordings take 1 ms."""
    world = SimpleNamespace(now=0.0, made=[], plan=Logged())

    def record(*arguments):
        world.now += 0.001
        world.made.append(Deferred(*arguments))
        return world.made[-1]

    def loop(addresses, steps=3):
        for _ in range(steps):
            for address in addresses:
                world.now += 0.1
                world.replays.launch(world.plan, [address], 0, 0)

    monkeypatch.setattr(replays, "time", SimpleNamespace(monotonic=lambda: world.now))
    world.record, world.loop, world.replays = record, loop, replays.Replays(world)
    return world


def test_every_launch_runs_once_on_its_own_addresses_and_stream(world):
    other = Logged()
    wanted = [((16, 32), 0, 7), ((32, 16), 0, 7), ((16, 32), 256, 7), ((16, 32), 0, 9)] * 5
    for launch in wanted:
        for plan in (world.plan, other):
            world.now += 1
            world.replays.launch(plan, *launch)
    assert world.plan.launches == other.launches == wanted
    assert (world.replays.recorded, world.replays.replayed) == (6, 40 - 6 * 2)


def test_addresses_that_never_repeat_are_not_recorded_and_not_hoarded(world):
    world.loop(range(20_000), steps=1)
    assert not world.made and len(world.replays._sightings) <= 8192


def test_recording_takes_a_small_share_of_the_time(world):
    while world.now < 1:
        for address in range(500):
            world.now += 1e-5
            world.replays.launch(world.plan, [address], 0, 0)
    assert 40 < len(world.made) < 55


def test_a_launch_that_cannot_be_recorded_runs_and_is_not_tried_again(world):
    def refuse(*arguments):
        world.made.append(None)
        raise PlanError("no")

    world.record = refuse
    world.loop([16], 10)
    assert (len(world.made), len(world.plan.launches)) == (1, 10)


def test_a_long_loop_does_not_churn_and_a_new_one_takes_over(world, monkeypatch):
    monkeypatch.setattr(replays, "MOST_RECORDINGS", 4)
    world.loop(range(6), 200)
    assert len(world.made) == 4
    world.loop(range(10, 14), 200)
    assert [each.closed for each in world.made] == [True] * 4 + [False] * 4
    world.replays.close()
    assert all(each.closed for each in world.made)
