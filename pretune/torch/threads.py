"""What the program's other threads may be doing."""

import sys
import threading
import weakref
from types import FrameType

# Threads that start in these modules run none of the program's GPU work.
_BYSTANDERS = (
    "pretune.",
    "multiprocessing.queues",
    "multiprocessing.resource_sharer",
    "torch.utils.data._utils.pin_memory",
    "torch._inductor.compile_worker",
    "tqdm.",
    "tensorboard.",
    "wandb.",
)

_callers = weakref.WeakSet[threading.Thread]()  # seen in any override. An ended thread's number goes to the next


def note_caller() -> None:
    _callers.add(threading.current_thread())


def has_one_caller() -> bool:
    """Whether only the main thread calls, with autograd's own threads while it waits for them."""
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    return not any(thread in _callers and not isinstance(thread, threading._DummyThread) for thread in others)


def unknown_thread() -> str | None:
    """Names another Python thread that could synchronize the device now. While any stream is being captured that fails,
    whatever the capture's mode, and the error would be the program's."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    in_autograd = isinstance(threading.current_thread(), threading._DummyThread)
    waiting = [ident for ident, frame in frames.items() if frame.f_code.co_name == "_engine_run_backward"]
    if in_autograd and len(waiting) == 1:  # it waits for this very call
        del frames[waiting[0]]
    for ident, frame in frames.items():
        if not (module := _started_in(frame)).startswith(_BYSTANDERS):
            name = next((thread.name for thread in threading.enumerate() if thread.ident == ident), str(ident))
            return f"thread {name!r} of {module} could synchronize the device (if it never does, use --replay always)"
    return None


def _started_in(frame: FrameType | None) -> str:
    started_in = "threading"
    while frame:
        module = frame.f_globals.get("__name__", "")
        started_in, frame = started_in if module == "threading" else module, frame.f_back
    return started_in
