"""An object in a process of its own, so that contenders start afresh and still take turns."""

import multiprocessing
import os
import tempfile
from contextlib import nullcontext

_CACHES = ("CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def _obey(pipe, make, arguments, caches):
    with nullcontext(caches) if caches else tempfile.TemporaryDirectory() as folder:
        os.environ.update({name: f"{folder}/{name}" for name in _CACHES})
        subject = make(*arguments)
        while request := pipe.recv():
            pipe.send(request[0] and getattr(subject, request[0])(*request[1], **request[2]))


class Remote:
    """Calling it calls a method of `make(*arguments)`. Its process has empty compiler caches, or those in `caches`."""

    def __init__(self, stack, make, *arguments, caches=None):
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(
            target=_obey, args=(theirs, make, arguments, caches)
        )
        self.process.start()
        theirs.close()
        stack.callback(self.process.kill)

    def __call__(self, method, *arguments, **options):
        self.pipe.send((method, arguments, options))
        return self.pipe.recv()

    def kill(self):
        self.process.kill()
        self.process.join()

    def end(self):
        self.pipe.send(None)
        self.process.join()


def wait_until_ready(groups):
    """So that no process is still importing while another is timed."""
    for remotes in groups:
        for remote in remotes.values():
            remote(None)
