"""What several benchmarks share. It loads neither PyTorch nor a CUDA library."""

import argparse
import os
import subprocess
import sys
import time
from functools import cache


def parser_for(doc):
    return argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)


def pretune_command(*arguments):
    return [sys.executable, "-m", "pretune", *map(str, arguments)]


def pretune_output(*arguments, env=None, check=True):
    return subprocess.run(pretune_command(*arguments), env=env, text=True, stdout=subprocess.PIPE, check=check).stdout


@cache
def gpu_target():
    """The first GPU's target id. Ask before any timing, since this opens the GPU in another process."""
    return pretune_output("target").strip()


def default_environment(**settings):
    """This process's environment, with only these of pretune's settings."""
    return {name: value for name, value in os.environ.items() if not name.startswith("PRETUNE_")} | settings


def in_turn(contenders, turn):
    """The order is reversed at every other turn, so that a drift in speed favours nobody."""
    return list(contenders)[:: -1 if turn % 2 else 1]


def seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def relative_error(ours, right):
    return ((ours.float() - right).norm() / right.norm()).item()


def check_result(ours, right):
    error = relative_error(ours, right)
    assert error < 2e-2, f"the result differs from PyTorch's by {error}"
