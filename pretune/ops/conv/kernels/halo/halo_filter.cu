// A filter gradient, in two kernels. A warpgroup keeps one row of taps: 64 filters by TAPS_W panels of 64 channels, each
// panel the same copy of the input, one tap further on. A product adds up 8 pixels of each of two rows of the tile.
// Each block leaves its sums as its threads hold them, four at a time. The second kernel adds them in a fixed order.

constexpr int THREADS = 128 * TAPS_H, GRADIENT_LINES = TILE_H * TILE_W, FOURS = THREADS * SUMS / 4;

extern "C" __global__ void __launch_bounds__(THREADS, 1) pretune_halo_filter(
    const Shape shape, const T* __restrict__ x, const T* __restrict__ dy, float4* __restrict__ partial
) {
    extern __shared__ __align__(1024) u8 memory[];
    const int r = __shfl_sync(0xffffffff, threadIdx.x / 128, 0), turns = turns_of(shape);
    const Slice slice;
    const auto copy = [&](int turn) {
        if (turn < turns) {
            const Tile tile(shape, turn);
            u8* const stage = memory + turn % STAGES * STAGE_LINES * 128;
            const T* const image = dy + (long long)tile.n * (shape.out_height * shape.out_width * ALL_FILTERS) + slice.filter;
            copy_pixels<TILE_H, TILE_W, ALL_FILTERS, THREADS>(
                stage, image, tile.p, tile.q, shape.out_height, shape.out_width, slice.has_filter(threadIdx.x % 8 * 8));
            copy_input<THREADS>(stage + GRADIENT_LINES * 128, x, shape, slice, tile);
        }
        commit_copies();
    };
#pragma unroll 1
    for (int turn = 0; turn < STAGES - 1; turn++) copy(turn);

    float sums[SUMS] = {};
#pragma unroll 1
    for (int turn = 0; turn < turns; turn++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        if (r == 0) copy(turn + STAGES - 1);  // and the others afterwards, so that one always multiplies
        const unsigned gradients = address_of(memory) + turn % STAGES * STAGE_LINES * LINE;
        const unsigned inputs = gradients + (GRADIENT_LINES + r * DILATION_H * SPAN_W) * LINE;
        begin_products(sums);
#pragma unroll
        for (int i = 0; i < GRADIENT_LINES / 16; i++) {
            const int down = i / (TILE_W / 8) * 2, across = i % (TILE_W / 8) * 8;
            multiply(
                sums, descriptor(gradients + (down * TILE_W + across) * LINE, TILE_W * LINE),
                descriptor(inputs + (down * SPAN_W + across) * LINE, SPAN_W * LINE, DILATION_W * LINE), true);
        }
        commit_products();
        if (r != 0) copy(turn + STAGES - 1);
        await_products(sums);
    }

    partial += (long long)blockIdx.x * FOURS + threadIdx.x;
#pragma unroll
    for (int i = 0; i < SUMS; i += 4) partial[i / 4 * THREADS] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
}

inline void add(float4& total, const float4 part) { total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w; }

// A block takes 32 fours of one slice, and its warps share the parts.
extern "C" __global__ void __launch_bounds__(32 * ADDERS, 3) pretune_halo_filter_sum(
    const int parts, const float4* __restrict__ partial, T* __restrict__ dw
) {
    __shared__ float4 shares[ADDERS][32];
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, four = blockIdx.x / SLICES * 32 + lane;
    float4 total = {}, found[TERMS] = {};
#pragma unroll
    for (int i = 0; i < TERMS; i++)
        if (const int part = i * ADDERS + warp; part < parts) found[i] = partial[(long long)(part * SLICES + blockIdx.x % SLICES) * FOURS + four];
#pragma unroll
    for (int i = 0; i < TERMS; i++) add(total, found[i]);
    shares[warp][lane] = total;
    __syncthreads();
    if (warp) return;
#pragma unroll
    for (int other = 1; other < ADDERS; other++) add(total, shares[other][lane]);

    const Slice slice;
    const int thread = four % THREADS, eight = four / THREADS, tap = thread / 128 * TAPS_W + eight / 8;
    const float values[4] = {total.x, total.y, total.z, total.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int f = thread % 128 / 32 * 16 + i / 2 * 8 + lane / 4, c = eight % 8 * 8 + lane % 4 * 2 + i % 2;
        if (slice.has_filter(f) && slice.has_channel(c)) narrow(dw[((slice.filter + f) * TAPS + tap) * GROUP_CHANNELS + slice.channel + c], values[i]);
    }
}
