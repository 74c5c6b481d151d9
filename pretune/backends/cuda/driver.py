"""The CUDA driver API, with errors raised."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cu

from pretune.backends.interface import NoGpu
from pretune.schema.errors import PlanError

__all__ = ["CudaError", "call", "cu"]


class CudaError(PlanError):
    def __init__(self, status: Any) -> None:
        super().__init__(f"the CUDA driver answered {status.name}")
        self.out_of_memory = status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY


def call(returned: tuple[Any, ...]) -> Any:
    """Check what a binding returned, and give its value or values."""
    if returned[0]:
        raise CudaError(returned[0])
    return returned[1] if len(returned) == 2 else returned[1:]


def device_count() -> int:
    try:
        call(cu.cuInit(0))
        return int(call(cu.cuDeviceGetCount()))
    except CudaError as error:
        hint = "check nvidia-smi and CUDA_VISIBLE_DEVICES; a process forked after its parent used CUDA has none"
        raise NoGpu(f"no GPU is visible: {error}; {hint}") from None


def identity(index: int) -> tuple[str, str]:
    """A device's or MIG slice's UUID, as nvidia-smi spells a device's, and its name."""
    device = call(cu.cuDeviceGet(index))
    name = call(cu.cuDeviceGetName(256, device)).split(b"\0")[0].decode()
    # In CUDA 12 only the second version tells a MIG slice from its parent. CUDA 13 has it under the plain name.
    get_uuid = getattr(cu, "cuDeviceGetUuid_v2", cu.cuDeviceGetUuid)
    return f"GPU-{uuid.UUID(bytes=bytes(call(get_uuid(device)).bytes))}", name


def attribute(index: int, name: str) -> int:
    which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call(cu.cuDeviceGetAttribute(which, call(cu.cuDeviceGet(index)))))


def current_index() -> int:
    status, device = cu.cuCtxGetDevice()
    return 0 if status else int(device)


def is_capturing(stream: int) -> bool:
    return stream > 1 and bool(call(cu.cuStreamIsCapturing(stream)))  # 0 and 1 are the legacy stream, which cannot


def new_stream() -> int:
    return int(call(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))


@contextmanager
def capture_mode(name: str) -> Iterator[None]:
    """How strictly this thread's calls are held to captures under way: RELAXED or THREAD_LOCAL."""
    before = call(
        cu.cuThreadExchangeStreamCaptureMode(getattr(cu.CUstreamCaptureMode, f"CU_STREAM_CAPTURE_MODE_{name}"))
    )
    try:
        yield
    finally:
        call(cu.cuThreadExchangeStreamCaptureMode(before))


@contextmanager
def captured(stream: int, launch: Any) -> Iterator[Any]:
    """The graph of what `launch()` queues on the stream, or None if it cannot be captured."""
    call(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
    launched = False
    try:
        launch()
        launched = True
    except PlanError:
        pass
    finally:
        status, graph = cu.cuStreamEndCapture(stream)
    try:
        yield graph if launched and not status else None
    finally:
        if not status:
            cu.cuGraphDestroy(graph)
