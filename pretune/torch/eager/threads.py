"""Which of the program's threads call PyTorch."""

import threading
import weakref

_callers = weakref.WeakSet[threading.Thread]()  # seen in any override. An ended thread's number goes to the next


def note_caller() -> None:
    _callers.add(threading.current_thread())


def has_one_caller() -> bool:
    """Whether only the main thread calls, with autograd's own threads while it waits for them."""
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    return not any(thread in _callers and not isinstance(thread, threading._DummyThread) for thread in others)
