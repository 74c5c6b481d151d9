// A channels-first depthwise filter gradient. A warp takes one block of one channel's taps, and one of PARTS runs of
// that channel's tiles of dy. Its lanes add their sums up in a fixed order.

extern "C" __global__ void BOUNDED pretune_depthwise_rows_filter(${const Sizes sizes, }
    const T* __restrict__ x, const T* __restrict__ dy, RESULT* __restrict__ result
) {
    constexpr int BLOCKS_ACROSS = (TAPS_W + BLOCK_W - 1) / BLOCK_W, BLOCKS = (TAPS_H + BLOCK_H - 1) / BLOCK_H * BLOCKS_ACROSS;
    constexpr int SPAN_H = (TILE_H - 1) * STEP_H + (BLOCK_H - 1) * DILATION_H + 1;
    constexpr int SPAN_W = (TILE_W - 1) * STEP_W + (BLOCK_W - 1) * DILATION_W + 1;
    const position_t warp = (position_t)blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
    const offset_t part = warp / BLOCKS / CHANNELS, c = warp / BLOCKS % CHANNELS;
    const int first_r = warp % BLOCKS / BLOCKS_ACROSS * BLOCK_H, first_s = warp % BLOCKS_ACROSS * BLOCK_W;
    if (part >= PARTS) return;

    float sums[BLOCK_H][BLOCK_W] = {};
    const position_t end = min((position_t)((part + 1) * TILES_PER_PART), (position_t)TILES);
#pragma unroll 1
    for (position_t tile = part * TILES_PER_PART + lane; tile < end; tile += 32) {
        const position_t strip = tile / TILES_ACROSS;
        const offset_t plane = (ONE_ROW ? strip : strip / TILES_DOWN) * CHANNELS + c;
        const offset_t p = ONE_ROW ? 0 : strip % TILES_DOWN * TILE_H, q = tile % TILES_ACROSS * TILE_W;
        const offset_t top = p * STEP_H + first_r * DILATION_H - PAD_H, left = q * STEP_W + first_s * DILATION_W;
        // A tile may hang over dy. Those pixels are skipped, since a zero for them would turn an infinity in x into NaN.
        const auto has = [&](int i, int j) {
            return (!i || TARGET_HEIGHT % TILE_H == 0 || p + i < TARGET_HEIGHT) && (!j || TARGET_WIDTH % TILE_W == 0 || q + j < TARGET_WIDTH);
        };
        float slopes[TILE_H][TILE_W];
#pragma unroll
        for (int i = 0; i < TILE_H; i++)
            read_run<0, TARGET_ALIGNED>(slopes[i], dy + (plane * TARGET_HEIGHT + p + i) * TARGET_WIDTH, q, TARGET_WIDTH, !i || p + i < TARGET_HEIGHT);
#pragma unroll
        for (int down = 0; down < SPAN_H; down++) {
            float run[SPAN_W];
            const T* const row = x + (plane * SOURCE_HEIGHT + top + down) * SOURCE_WIDTH;
            read_run<-PAD_W, SOURCE_ALIGNED>(run, row, left, SOURCE_WIDTH, (position_t)(top + down) < SOURCE_HEIGHT);
#pragma unroll
            for (int i = 0; i < TILE_H; i++) {
                const int reach = down - i * STEP_H, r = reach / DILATION_H;
                if (reach < 0 || reach % DILATION_H || r >= BLOCK_H) continue;
#pragma unroll
                for (int j = 0; j < TILE_W; j++)
#pragma unroll
                    for (int s = 0; s < BLOCK_W; s++)
                        if (has(i, j)) sums[r][s] += run[j * STEP_W + s * DILATION_W] * slopes[i][j];
            }
        }
    }

#pragma unroll
    for (int i = 0; i < BLOCK_H * BLOCK_W; i++) {
        const int r = first_r + i / BLOCK_W, s = first_s + i % BLOCK_W;
        float sum = sums[i / BLOCK_W][i % BLOCK_W];
#pragma unroll
        for (int apart = 16; apart; apart /= 2) sum += __shfl_xor_sync(0xffffffff, sum, apart);
        if (lane == 0 && r < TAPS_H && s < TAPS_W) narrow(result[((part * CHANNELS + c) * TAPS_H + r) * TAPS_W + s], sum);
    }
}
