"""Faults for the fleet's tests, planted in any device process that has this folder on PYTHONPATH.

A GEMM's m chooses the fault that it meets. Files in $FAULTS switch the others on and off.
"""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

SEGFAULTS, HANGS, HELD, KILLS_WORKER, RAISES, CRASHES_SEARCH, ILLEGAL_ACCESS, WRONG = range(101, 109)


def switched_on(name):
    return Path(os.environ["FAULTS"], name).exists()


def note(event, problem):
    with Path(os.environ["FAULTS"], "searches").open("a") as searches:
        searches.write(f"{event} {getattr(problem, 'm', 0)} {os.getpid()}\n")


def segfault():
    ctypes.string_at(0)


def plant_in_algorithms():
    from pretune.ops.gemm import cpu

    def faulty(problem, a, b):
        if problem.m == SEGFAULTS:
            segfault()
        time.sleep(3600 if problem.m == HANGS else 0.005)  # it must never win, since no runtime has it
        return a @ b

    def on_this_device(algorithm):
        def run(problem, a, b):
            if switched_on("sick") or switched_on("sick_under_load"):
                segfault()
            return algorithm(problem, a, b) + (problem.m == WRONG and switched_on("wrong"))

        return run

    cpu.ALGORITHMS |= {name: on_this_device(run) for name, run in (cpu.ALGORITHMS | {"faulty": faulty}).items()}


def plant_in_profiler():
    from pretune.schema.target import Target
    from pretune.search.contract import DeviceBusy, DeviceLost, MemoryShort
    from pretune.search.measure import ceilings, devices

    open_profiler = devices.open_profiler

    def check():
        if switched_on("sick"):
            raise DeviceLost("the device has fallen off the bus")

    def require_quiet():
        if switched_on("busy"):
            raise DeviceBusy("another process is using the device")
        if switched_on("short"):
            raise MemoryShort("tuning needs 1 MiB, and other processes leave too little memory")

    def open_faulty_profiler(device):
        opened = open_profiler(device)
        if device == "cpu":
            opened.backend.check, opened.require_quiet = check, require_quiet
            opened.backend.uuid = os.environ.get("FAULTS_UUID")
            if name := os.environ.get("FAULTS_TARGET"):  # NumPy under another name, for a fleet of two targets
                opened.backend.target = ceilings.CPU = Target.parse(name)
        return opened

    devices.open_profiler = open_faulty_profiler


def write_to_an_unmapped_address():
    import cupy

    source = 'extern "C" __global__ void stray(long long address) { *(volatile int*)address = 1; }'
    cupy.RawKernel(source, "stray")((1,), (1,), (cupy.int64(0xDEAD0000),))
    with suppress(cupy.cuda.runtime.CUDARuntimeError):  # the error is sticky, and the search must find it itself
        cupy.cuda.runtime.deviceSynchronize()


def plant_in_search():
    from pretune.search import tuning
    from pretune.search.contract import Step
    from pretune.search.measure.arena import Arena

    tune, launcher, stray_launches = tuning.tune, Arena.timed_launcher, []

    def faulty_launcher(*arguments, **options):
        """Where `stray_launches` asks for it, the second candidate's launch is a kernel that faults."""
        stray = stray_launches and stray_launches.pop()
        return write_to_an_unmapped_address if stray else launcher(*arguments, **options)

    def faulty_tune(problem, profiler, options, watch):
        m = getattr(problem, "m", 0)
        note("start", problem)
        while m == HELD and switched_on("hold"):
            watch(Step(None, 60))
            time.sleep(0.05)
        if m == KILLS_WORKER and switched_on("lethal"):
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(60)
        if m == RAISES:
            raise ValueError("a bug [bold]in the search")
        if m == CRASHES_SEARCH:
            segfault()
        stray_launches[:] = [True, False] if m == ILLEGAL_ACCESS and not options.barred else []

        def impatient_watch(step):
            watch(Step(step.candidate, 2) if step.candidate else step)

        tuned = tune(problem, profiler, options, impatient_watch if m == HANGS else watch)
        note("end", problem)
        return tuned

    tuning.tune, Arena.timed_launcher = faulty_tune, faulty_launcher


if "pretune.worker.device.main" in sys.orig_argv and "FAULTS" in os.environ:
    plant_in_algorithms()
    plant_in_profiler()
    plant_in_search()
