// Partial sums of a depthwise filter gradient, channels last. A warp spans 32 * LANES channels and walks over every
// PARTS * 4th tile of dy, with the whole filter's sums in registers. The four warps of a block add theirs up in a
// fixed order, which leaves PARTS sums of each element for the sum kernel.

typedef ELEMENT T;
typedef Pack<T, LANES> Channels;

extern "C" __global__ void __launch_bounds__(128) pretune_depthwise_filter(${const Sizes sizes, }
    const T* __restrict__ x, const T* __restrict__ dy, float* __restrict__ partial
) {
    constexpr int TAPS = TAPS_H * TAPS_W, SLICES = (CHANNELS + 32 * LANES - 1) / (32 * LANES);
    constexpr int SPAN_H = (TILE_H - 1) * STRIDE_H + (TAPS_H - 1) * DILATION_H + 1;
    constexpr int SPAN_W = (TILE_W - 1) * STRIDE_W + (TAPS_W - 1) * DILATION_W + 1;
    ${constexpr|const} position_t ROWS = (OUT_HEIGHT + TILE_H - 1) / TILE_H, COLUMNS = (OUT_WIDTH + TILE_W - 1) / TILE_W;
    const int warp = threadIdx.x / 32, slot = threadIdx.x % 32 * LANES;
    const offset_t part = blockIdx.x / SLICES, first = blockIdx.x % SLICES * 32 * LANES, c = first + slot;

    float sums[TAPS][LANES] = {};
    for (position_t tile = part * 4 + warp; c < CHANNELS && tile < BATCH * ROWS * COLUMNS; tile += PARTS * 4) {
        const offset_t n = tile / COLUMNS / ROWS, p = tile / COLUMNS % ROWS * TILE_H, q = tile % COLUMNS * TILE_W;
        const offset_t top = p * STRIDE_H - PAD_H, left = q * STRIDE_W - PAD_W;
        const T* const gradients = dy + ((n * OUT_HEIGHT + p) * OUT_WIDTH + q) * CHANNELS + c;
        const T* const inputs = x + ((n * HEIGHT + top) * WIDTH + left) * CHANNELS + c;
        // A tile may hang over dy. Those pixels are skipped, since a zero for them would turn an infinity in x into NaN.
        const auto has = [&](int i, int j) { return (OUT_HEIGHT % TILE_H == 0 || p + i < OUT_HEIGHT) && (OUT_WIDTH % TILE_W == 0 || q + j < OUT_WIDTH); };
        Channels slopes[TILE_H][TILE_W] = {};
#pragma unroll
        for (int i = 0; i < TILE_H; i++)
#pragma unroll
            for (int j = 0; j < TILE_W; j++)
                if (has(i, j)) slopes[i][j] = *(const Channels*)(gradients + ((offset_t)i * OUT_WIDTH + j) * CHANNELS);
#pragma unroll
        for (int down = 0; down < SPAN_H; down++) {
            Channels row[SPAN_W] = {};
#pragma unroll
            for (int across = 0; across < SPAN_W; across++)
                if ((position_t)(top + down) < HEIGHT && (position_t)(left + across) < WIDTH)
                    row[across] = *(const Channels*)(inputs + ((offset_t)down * WIDTH + across) * CHANNELS);
#pragma unroll
            for (int i = 0; i < TILE_H; i++) {
                const int reach = down - i * STRIDE_H, r = reach / DILATION_H;
                if (reach < 0 || reach % DILATION_H || r >= TAPS_H) continue;
#pragma unroll
                for (int j = 0; j < TILE_W; j++)
#pragma unroll
                    for (int s = 0; s < TAPS_W; s++)
#pragma unroll
                        for (int lane = 0; lane < LANES; lane++)
                            if (has(i, j)) sums[r * TAPS_W + s][lane] += widen(row[j * STRIDE_W + s * DILATION_W].at[lane]) * widen(slopes[i][j].at[lane]);
            }
        }
    }

    __shared__ float totals[32 * LANES * TAPS];  // [channel][tap], as the filter is
    for (int turn = 0; turn < 4; turn++) {
        if (warp == turn)
#pragma unroll
            for (int i = 0; i < LANES * TAPS; i++) totals[slot * TAPS + i] = (turn ? totals[slot * TAPS + i] : 0) + sums[i % TAPS][i / TAPS];
        __syncthreads();
    }
    for (int i = threadIdx.x; i < 32 * LANES * TAPS && first * TAPS + i < CHANNELS * TAPS; i += 128)
        partial[(part * CHANNELS + first) * TAPS + i] = totals[i];
}
