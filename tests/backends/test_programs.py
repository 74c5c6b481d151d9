"""Compiled kernels describe themselves, so that they run with no source and no compiler."""

import struct

import msgspec
import numpy as np
import pytest

from pretune.backends.program import Kernel, KernelLaunch, Pointer, Program, ProgramSource, Scalar, program_key
from pretune.ops import planner
from pretune.ops.conv.cudnn.digest import code_digest
from pretune.ops.table import open_backend
from pretune.schema.plan import CudnnPlan, KernelPlan
from pretune.schema.target import Target
from pretune.search.space import Space
from tests.support import arrays, oracle, records
from tests.support.cases import DEPTHWISE, MAXIMUM, PLAIN, STEM
from tests.support.programs import need_module
from tests.support.tuning import profiler_on

REVERSE = """
extern "C" __global__ void reverse(float* data, int count, float scale) {
    extern __shared__ float held[];
#if __CUDA_ARCH__ == 900
    asm volatile("wgmma.fence.sync.aligned;");
#endif
    for (int i = threadIdx.x; i < count; i += blockDim.x) held[i] = data[i];
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += blockDim.x) data[i] = scale * held[count - 1 - i];
}
"""


def test_hoppers_own_instructions_compile():
    need_module("cuda.bindings")
    from pretune.backends.cuda.compiler import compile_source

    assert compile_source(REVERSE, (9, 0)).startswith(b"\x7fELF")


def test_cudnns_stored_code_keeps_the_name_that_format_1_gave_it():
    assert (
        code_digest("1.35.1", Target.parse(records.H200), PLAIN, CudnnPlan(46, (("TILEK", 1),)))
        == "8ea23cceb9dcff6f96b4b5113cb224b6"
    )


@pytest.mark.gpu
def test_scalars_offsets_and_dynamic_shared_memory_past_48_kib():
    import cupy

    count, data = 15_000, cupy.arange(15_004, dtype="f4")
    arguments = (Pointer(0, 16), Scalar(struct.pack("<i", count)), Scalar(struct.pack("<f", 2)))
    source = ProgramSource((Kernel(REVERSE, "reverse", arguments, 1, 128, 4 * count),))
    code = profiler_on(0).backend.compiler.build("key", lambda: source, {}).code()
    open_backend(0).compiler.build("key", None, code).launch([data.data.ptr], 0, 0)
    assert data.get().tolist() == [0, 1, 2, 3, *range(30_006, 6, -2)]


@pytest.mark.gpu
@pytest.mark.parametrize("problem", [MAXIMUM, msgspec.structs.replace(DEPTHWISE, direction="backward_filter"), STEM])
def test_stored_kernels_run_with_no_template_and_format_1s_with_no_compiler(problem, monkeypatch):
    from pretune.backends.cuda import compiler
    from pretune.backends.kernels import library, source
    from pretune.backends.triton import source as triton_source
    from pretune.backends.triton import steps

    backend, inputs = profiler_on(0).backend, oracle.random_inputs(problem)
    space = Space(backend, 1 << 30)
    plan = next((each for each in space.listed(problem) if isinstance(each, KernelPlan)), None)
    plan = plan or next(each for each in space.rewritten(problem) if each.rewrite == "space_to_depth")
    code = planner.unpack_code(planner.pack_code(planner.build(backend, problem, plan)))
    monkeypatch.setattr(compiler, "compile_source", None)
    bare = {name: data for name, data in code.items() if not name.startswith("program:")}
    oracle.check(
        problem, inputs, arrays.launch(0, problem, planner.build(open_backend(0), problem, plan, bare), inputs)
    )
    steps.program_for.cache_clear()
    monkeypatch.setattr(source, "_read", None)
    monkeypatch.setattr(triton_source, "_read", None)
    monkeypatch.setattr(library, "_configs", None)
    oracle.check(
        problem, inputs, arrays.launch(0, problem, planner.build(open_backend(0), problem, plan, code), inputs)
    )


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")  # Triton's own
def test_a_kernel_of_another_compiler_runs_under_a_name_that_this_release_does_not_know():
    triton, torch = pytest.importorskip("triton"), pytest.importorskip("torch")
    import triton.language as tl

    @triton.jit
    def doubled(source, target, count):
        at = tl.program_id(0) * 256 + tl.arange(0, 256)
        tl.store(target + at, 2 * tl.load(source + at, at < count), at < count)

    x, y = torch.arange(1001.0, device="cuda"), torch.zeros(1001, device="cuda")
    made = doubled.warmup(x, y, 1001, grid=(4,))
    hidden = (Scalar(bytes(8)),) * 2  # Triton's two trailing pointers
    arguments = (Pointer(0), Pointer(1), Scalar(struct.pack("<i", 1001)), *hidden)
    launch = KernelLaunch(
        "cubin", made.name, (4, 1, 1), (32 * made.metadata.num_warps, 1, 1), made.metadata.shared, arguments
    )
    plan = KernelPlan("from_triton")
    code = {"cubin": made.asm["cubin"], program_key(MAXIMUM, plan): msgspec.msgpack.encode(Program((launch,)))}
    planner.build(profiler_on(0).backend, MAXIMUM, plan, code).launch([x.data_ptr(), y.data_ptr()], 0, 0)
    np.testing.assert_array_equal(y.cpu(), np.arange(0, 2002, 2))
