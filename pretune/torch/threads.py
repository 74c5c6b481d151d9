"""What the program's other threads may be doing."""

import sys
import threading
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

_callers: set[int] = set()  # the threads seen in any override


def note_caller() -> None:
    _callers.add(threading.get_ident())


def has_one_caller() -> bool:
    """Whether only the main thread calls, with autograd's own threads while it waits for them."""
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    return not any(thread.ident in _callers and not isinstance(thread, threading._DummyThread) for thread in others)


def none_can_synchronize() -> bool:
    """Whether no other Python thread could synchronize the device now. While any stream is being captured that fails,
    whatever the capture's mode, and the error would be the program's."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    in_autograd = isinstance(threading.current_thread(), threading._DummyThread)
    waiting = [frame for frame in frames.values() if frame.f_code.co_name == "_engine_run_backward"]
    if in_autograd and len(waiting) == 1:  # it waits for this very call
        return all(frame is waiting[0] or _is_bystander(frame) for frame in frames.values())
    return all(map(_is_bystander, frames.values()))


def _is_bystander(frame: FrameType | None) -> bool:
    started_in = ""
    while frame:
        module = frame.f_globals.get("__name__", "")
        started_in, frame = started_in if module == "threading" else module, frame.f_back
    return started_in.startswith(_BYSTANDERS)
