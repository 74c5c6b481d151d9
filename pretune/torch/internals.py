"""All that is taken from PyTorch's private modules, whose public wrappers cost more than a served call may."""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from pretune import settings
from pretune.schema.aten import TensorMeta
from pretune.schema.dtypes import INTEGERS, LONG_NAMES
from pretune.schema.tensor import round_up

F = TypeVar("F", bound=Callable[..., Any])

SUPPORTED_TORCH = ((2, 11), (2, 14))
_PRECISIONS = ("none", "ieee", "tf32")
_TF32_EXISTS = not settings.load().no_tf32

C: Any = torch._C
_compiler_state = torch._guards._TLS
DTYPES = {getattr(torch, long): name for name, long in (LONG_NAMES | INTEGERS | {"bool": "bool"}).items()}
TORCH_DTYPES = {name: dtype for dtype, name in DTYPES.items()}


def unsupported(device: str) -> str | None:
    """Why this PyTorch cannot be served, if it cannot."""
    if not _within(torch.__version__, SUPPORTED_TORCH):
        return f"PyTorch {torch.__version__} is not supported, only {_spelled(SUPPORTED_TORCH)}"
    if device == "cuda" and torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was not built for CUDA"
    try:
        _tf32_guard()
    except (OSError, AttributeError) as error:
        return f"this build of PyTorch does not tell when it turns TF32 off ({error})"
    return None


class Switches(NamedTuple):
    """What PyTorch's global and thread-local settings demand of a call."""

    honoured: bool  # plans can meet them at all
    deterministic: bool
    tf32: bool = False


def conv_switches(dtype: torch.dtype) -> tuple[bool, ...]:
    """The fields of Switches, in a plain tuple since every call asks."""
    deterministic = C._get_cudnn_deterministic() or C._get_deterministic_algorithms()
    precision = C._get_fp32_precision_getter("cuda", "conv") if dtype is torch.float32 else "ieee"
    return C._get_cudnn_enabled() and precision in _PRECISIONS, deterministic, precision == "tf32" and _TF32_EXISTS


def gemm_switches(dtype: torch.dtype) -> tuple[bool, ...]:
    tf32, split, usual = False, True, C._get_sm_carveout_experimental() is None
    if dtype is torch.bfloat16:
        _, split = C._get_cublas_allow_bf16_reduced_precision_reduction()
    elif dtype is torch.float16:
        _, split = C._get_cublas_allow_fp16_reduced_precision_reduction()
        usual = usual and not C._get_cublas_allow_fp16_accumulation()
    elif dtype is torch.float32:
        precision = C._get_fp32_precision_getter("cuda", "matmul")
        usual, tf32 = usual and precision in _PRECISIONS, precision == "tf32" and _TF32_EXISTS and not _tf32_guard()()
    return usual and split, C._get_deterministic_algorithms(), tf32


@cache
def _tf32_guard() -> Callable[[], bool]:
    """Whether this thread is under the NoTF32Guard of PyTorch's linear algebra, which Python is not shown."""
    library = ctypes.PyDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
    guarded = library._ZN2at11NoTF32Guard19should_disable_tf32Ev
    guarded.restype, guarded.argtypes = ctypes.c_bool, ()
    return guarded


def described(argument: Any) -> Any:
    """An operator's argument as the ATen table takes it."""
    if isinstance(argument, list) and len(argument) == 1 and isinstance(argument[0], torch.Tensor):
        argument = argument[0]
    if isinstance(argument, torch.Tensor):
        return TensorMeta(tuple(argument.shape), argument.stride(), DTYPES.get(argument.dtype, "other"))
    return DTYPES.get(argument, "other") if isinstance(argument, torch.dtype) else argument


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its values as its strides say: it is no wrapper, and is not batched or negated."""
    return C._dispatch_keys(tensor).raw_repr() in _plain_keys()


@cache
def _plain_keys() -> frozenset[int]:
    """On each device, of an ordinary tensor and of one made in inference mode."""
    found = set()
    for device in ("CPU", "CUDA"):
        keys = C.DispatchKeySet(getattr(C.DispatchKey, device)).add(getattr(C.DispatchKey, f"Autocast{device}"))
        recorded = keys.add(C.DispatchKey.ADInplaceOrView).add(getattr(C.DispatchKey, f"Autograd{device}"))
        found |= {keys.raw_repr(), recorded.raw_repr()}
    return frozenset(found)


def is_transformed() -> bool:
    """By vmap, forward-mode differentiation or a dispatch mode, none of which could see into a plan."""
    dual = torch.autograd.forward_ad._current_level >= 0
    return bool(C._are_functorch_transforms_active() or C._len_torch_dispatch_stack() or dual)


def is_compiler_at_work() -> bool:
    """On this thread. Its calls are then trials, by whose times it chooses padding and kernels for later runs too."""
    return _compiler_state.__dict__.get("compile_context") is not None


def is_under_hooks() -> bool:
    """On saved tensors, as checkpointing and offloading set them."""
    return bool(C._autograd._top_saved_tensors_default_hooks(False))


def overload(name: str) -> Any:
    operator, _, form = name.partition(".")
    return getattr(getattr(torch.ops.aten, operator), form or "default")


def allocator(device: str) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """empty_strided on the current device, from PyTorch's allocator."""
    allocate: Callable[..., torch.Tensor] = getattr(C._dynamo.guards, f"_empty_strided_{device}")
    return allocate


def scratch_allocator(device: str) -> tuple[Callable[[int, int], int], Callable[[int], None]]:
    """Functions to take bytes for work on a stream, and to give them back once it is queued. A tensor costs more."""
    if device == "cuda":
        return C._cuda_cudaCachingAllocator_raw_alloc, C._cuda_cudaCachingAllocator_raw_delete
    held: dict[int, Any] = {}

    def take(nbytes: int, stream: int) -> int:
        memory = np.empty(nbytes + 256, np.uint8)  # which raises MemoryError, unlike PyTorch's CPU allocator
        held[address := round_up(memory.ctypes.data, 256)] = memory
        return address

    return take, held.__delitem__


def hidden_from_dynamo(function: F) -> F:
    """Keep torch.compile from tracing a function that C++ calls back into, and all that it calls."""
    frames = C._dynamo.eval_frame
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    )
    return function


def scripted_as(function: F, original: Callable[..., Any]) -> F:
    """Have TorchScript take a function, which must live as long as the process, for one of PyTorch's."""
    if builtin := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(function, builtin)
    elif forms := torch._jit_internal.boolean_dispatched.get(original):
        torch._jit_internal.boolean_dispatched[function] = forms
    else:
        vars(function)["__prepare_scriptable__"] = lambda: original
    return function


def tensor_guard(*tensors: torch.Tensor) -> Callable[..., bool]:
    """Tells whether other tensors have the types, sizes, strides, dtypes, devices and `requires_grad` of these, and
    would be dispatched alike under the thread's modes. It is torch.compile's own check, and keeps no tensor."""
    sizes, strides = [list(each.shape) for each in tensors], [list(each.stride()) for each in tensors]
    guards = C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    check: Callable[..., bool] = guards.check
    return check


def _within(version: str, span: tuple[tuple[int, int], tuple[int, int]]) -> bool:
    return span[0] <= tuple(int(part) for part in version.split(".")[:2]) <= span[1]


def _spelled(span: tuple[tuple[int, int], tuple[int, int]]) -> str:
    return " to ".join(f"{major}.{minor}" for major, minor in span)
