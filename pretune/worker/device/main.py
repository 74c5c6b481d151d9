"""The device process: the only one that touches CUDA. Arguments: its socket's descriptor, and 0 or cpu."""

import faulthandler
import os
import sys
import traceback
from functools import cache
from multiprocessing.connection import Connection
from typing import Literal

import msgspec

from pretune.backends.profiler import Profiler
from pretune.schema.errors import PretuneError
from pretune.schema.family import Span
from pretune.search import tuning
from pretune.search.contract import DeviceBusy, DeviceLost, MemoryShort, Untunable, Watch
from pretune.search.measure.ceilings import target_info
from pretune.search.measure.devices import open_profiler
from pretune.search.ranges.tuning import recheck_ranges, tune_span
from pretune.worker.device.protocol import Answer, Check, Device, Measure, Raised, Reply, Request, Stepped, Tune


def carry_out(request: Request, profiler: Profiler, watch: Watch) -> object:
    match request:
        case Check():
            profiler.backend.check()
            backend = profiler.backend
            return Device(backend.target, backend.uuid, backend.driver, profiler.pytorch or "")
        case Measure():
            return target_info(profiler)
    try:
        if isinstance(request, Tune):
            if isinstance(request.problem, Span):
                return tune_span(request.problem, profiler, request.options, watch)
            return tuning.tune(request.problem, profiler, request.options, watch)
        recheck = recheck_ranges if request.tuned.record.ranges else tuning.recheck
        return recheck(request.tuned, profiler, watch, request.barred)
    except (Untunable, DeviceBusy, DeviceLost):
        raise
    except Exception as error:
        try:
            profiler.backend.check()
        except Exception:  # a broken context makes any later call fail, with that library's own exception
            raise DeviceLost(f"{type(error).__name__}: {error}") from error
        raise


def describe(error: Exception) -> Raised:
    if isinstance(error, MemoryShort):
        return Raised("short", str(error))
    if isinstance(error, Untunable | DeviceBusy):
        return Raised("busy" if isinstance(error, DeviceBusy) else "untunable", str(error))
    headline = str(error) if isinstance(error, PretuneError) else f"{type(error).__name__}: {error}"
    detail = f"{headline}\n{''.join(traceback.format_exception(error))}".encode(errors="replace").decode()
    return Raised("lost" if isinstance(error, DeviceLost) else "error", detail)


def serve(connection: Connection, device: int | Literal["cpu"]) -> None:
    requests = msgspec.msgpack.Decoder(Request)
    profiler = cache(lambda: open_profiler(device))

    def send(reply: Reply) -> None:
        connection.send_bytes(msgspec.msgpack.encode(reply))

    while True:
        request = requests.decode(connection.recv_bytes())
        try:
            value = carry_out(request, profiler(), lambda step: send(Stepped(step)))
            send(Answer(msgspec.Raw(msgspec.msgpack.encode(value))))
        except Exception as error:
            send(describe(error))


if __name__ == "__main__":
    faulthandler.enable()
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    try:
        serve(Connection(descriptor), "cpu" if sys.argv[2] == "cpu" else int(sys.argv[2]))
    except (EOFError, ConnectionError):
        os._exit(0)  # the libraries' own clean-up can hang on a broken context
