// One of CUTLASS's Hopper kernels, with no epilogue. NAME, ELEMENT, TILE_M, TILE_N, TILE_K and CLUSTER_M are defined
// by the caller, and for a GEMM also SCHEDULE and SCHEDULER. NAME returns 0 if it has launched.
#include <cute/tensor.hpp>
#include <cutlass/kernel_hardware_info.hpp>
#include <cutlass/gemm/dispatch_policy.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#ifdef SCHEDULE  // the two adapters' headers clash
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#else
#include <cutlass/conv/collective/collective_builder.hpp>
#include <cutlass/conv/device/conv_universal_adapter.hpp>
#include <cutlass/conv/kernel/conv_universal.hpp>
#endif

namespace {
using namespace cutlass;
using cute::Int, cute::Shape, cute::_1;
using Element = ELEMENT;
using Cluster = Shape<Int<CLUSTER_M>, _1, _1>;
constexpr int VECTOR = 16 / sizeof(Element);

template <class Tile, class Result, class Layout, class Schedule>
using EpilogueOf = typename epilogue::collective::CollectiveBuilder<
    arch::Sm90, arch::OpClassTensorOp, Tile, Cluster, epilogue::collective::EpilogueTileAuto, float, float,
    void, Layout, 8, Result, Layout, 8, Schedule>::CollectiveOp;

template <class Adapter>
int launch(const typename Adapter::Arguments& arguments, void* workspace, cudaStream_t stream) {
    if (Adapter::can_implement(arguments) != Status::kSuccess) return 1;
    return Adapter().run(arguments, workspace, stream) != Status::kSuccess;
}
}

#ifdef SCHEDULE
namespace {
using Tile = Shape<Int<TILE_M>, Int<TILE_N>, Int<TILE_K>>;
using Schedule = gemm::SCHEDULE;
using Epilogue = EpilogueOf<Tile, bfloat16_t, layout::ColumnMajor, std::conditional_t<
    std::is_base_of_v<gemm::KernelTmaWarpSpecializedCooperative, Schedule>,
    epilogue::TmaWarpSpecializedCooperative, epilogue::TmaWarpSpecialized>>;
using Mainloop = gemm::collective::CollectiveBuilder<
    arch::Sm90, arch::OpClassTensorOp, Element, layout::RowMajor, VECTOR, Element, layout::ColumnMajor, VECTOR, float,
    Tile, Cluster, gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>, Schedule>::CollectiveOp;
using Gemm = gemm::device::GemmUniversalAdapter<
    gemm::kernel::GemmUniversal<Shape<int, int, int, int>, Mainloop, Epilogue, gemm::SCHEDULER>>;
}

// The operands are swapped, so that the weights' rows fill the tile's long side. `sizes` is m, n and k.
extern "C" int NAME(const int* sizes, Element* tokens, Element* weights, bfloat16_t* result, void* workspace, cudaStream_t stream) {
    const int64_t m = sizes[0], n = sizes[1], k = sizes[2];
    Gemm::Arguments arguments{
        gemm::GemmUniversalMode::kGemm, {int(n), int(m), int(k), 1},
        {weights, {k, _1{}, int64_t(0)}, tokens, {k, _1{}, int64_t(0)}},
        {{1.0f, 0.0f}, nullptr, {_1{}, n, int64_t(0)}, result, {_1{}, n, int64_t(0)}},
    };
    arguments.hw_info.sm_count = KernelHardwareInfo::query_device_multiprocessor_count();
    return launch<Gemm>(arguments, workspace, stream);
}
#else
namespace {
using Tile = Shape<Int<TILE_M>, Int<TILE_N>, Shape<Int<TILE_K>>>;
using Epilogue = EpilogueOf<Tile, Element, layout::TensorNHWC, epilogue::TmaWarpSpecialized>;
using Mainloop = conv::collective::CollectiveBuilder<
    arch::Sm90, arch::OpClassTensorOp, conv::Operator::kFprop, Element, layout::TensorNHWC, VECTOR,
    Element, layout::TensorNHWC, VECTOR, float, Tile, Cluster,
    conv::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>, conv::collective::KernelScheduleAuto>::CollectiveOp;
using Problem = conv::ConvProblemShape<conv::Operator::kFprop, 2>;
using Conv = conv::device::ConvUniversalAdapter<conv::kernel::ConvUniversal<Problem, Mainloop, Epilogue>>;
}

// `sizes` is the input's and the filter's shapes, channels last, and the padding. The stride is 1.
extern "C" int NAME(const int* sizes, Element* x, Element* w, Element* y, void* workspace, cudaStream_t stream) {
    const int *input = sizes, *filter = sizes + 4, pad = sizes[8];
    const Problem problem(
        conv::Mode::kCrossCorrelation, {input[0], input[1], input[2], input[3]},
        {filter[0], filter[1], filter[2], filter[3]}, {pad, pad}, {pad, pad}, {1, 1}, {1, 1}, 1);
    Conv::ConvKernel::StrideD strides{};
    cute::for_each(cute::make_seq<3>{}, [&](auto axis) { cute::get<0, axis>(strides) = problem.stride_C[2 - axis]; });
    return launch<Conv>({problem, {x, w}, {{1.0f, 0.0f}, nullptr, strides, y, strides}}, workspace, stream);
}
#endif
