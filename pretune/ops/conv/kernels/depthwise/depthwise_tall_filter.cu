// Partial sums of a depthwise filter gradient, channels last, for filters of many rows. A thread keeps one row of the
// filter for LANES channels, so many fit an SM. A block has every row for ACROSS * LANES channels: its threads read
// the same run of rows of dy and x, and find them in L1.

typedef ELEMENT T;
typedef Pack<T, LANES> Channels;
constexpr int TAPS = TAPS_H * TAPS_W, SLICE = ACROSS * LANES, SLICES = (CHANNELS + SLICE - 1) / SLICE;
constexpr int SPAN_W = (TILE_W - 1) * STRIDE_W + (TAPS_W - 1) * DILATION_W + 1;

// A pixel's channels. A word of two bf16 values is parted in two instructions.
struct Widened {
    float at[LANES];

    void read(const T* from, bool is_there) {
#if IS_BF16 && LANES > 1
        Pack<unsigned, LANES / 2> words = {};
        if (is_there) words = *(const Pack<unsigned, LANES / 2>*)from;
#pragma unroll
        for (int i = 0; i < LANES; i++) at[i] = __uint_as_float(i % 2 ? words.at[i / 2] & 0xffff0000u : words.at[i / 2] << 16);
#else
        Channels channels = {};
        if (is_there) channels = *(const Channels*)from;
#pragma unroll
        for (int i = 0; i < LANES; i++) at[i] = widen(channels.at[i]);
#endif
    }
};

extern "C" __global__ void __launch_bounds__(ACROSS * TAPS_H, RESIDENT) pretune_depthwise_tall_filter(${const Sizes sizes, }
    const T* __restrict__ x, const T* __restrict__ dy, float* __restrict__ partial
) {
    const int r = threadIdx.x / ACROSS, slot = threadIdx.x % ACROSS * LANES;
    const offset_t part = blockIdx.x / SLICES, first = blockIdx.x % SLICES * SLICE, c = first + slot;

    float sums[TAPS_W][LANES] = {};
    position_t n = part * ROWS_PER_PART / OUT_HEIGHT, p = part * ROWS_PER_PART % OUT_HEIGHT;
#pragma unroll 1
    for (int turn = 0; turn < ROWS_PER_PART && n < BATCH && c < CHANNELS; turn++) {
        const position_t h = p * STRIDE_H - PAD_H + r * DILATION_H;
        const T* gradients = dy + (n * OUT_HEIGHT + p) * OUT_WIDTH * CHANNELS + c;
        const T* inputs = x + ((offset_t)((n * HEIGHT + h) * WIDTH) - PAD_W) * CHANNELS + c;
#pragma unroll 1
        for (offset_t q = 0; q < OUT_WIDTH && h < HEIGHT; q += TILE_W) {
            const offset_t left = q * STRIDE_W - PAD_W;
            // Pixels past dy's row are skipped, since a zero for them would turn an infinity in x into NaN.
            const auto has = [&](int j) { return OUT_WIDTH % TILE_W == 0 || q + j < OUT_WIDTH; };
            Widened row[SPAN_W], slopes[TILE_W];
#pragma unroll
            for (int i = 0; i < SPAN_W; i++) row[i].read(inputs + i * CHANNELS, (position_t)(left + i) < WIDTH);
#pragma unroll
            for (int j = 0; j < TILE_W; j++) slopes[j].read(gradients + j * CHANNELS, has(j));
#pragma unroll
            for (int j = 0; j < TILE_W; j++)
#pragma unroll
                for (int s = 0; s < TAPS_W; s++)
#pragma unroll
                    for (int lane = 0; lane < LANES; lane++)
                        if (has(j)) sums[s][lane] += row[j * STRIDE_W + s * DILATION_W].at[lane] * slopes[j].at[lane];
            gradients += TILE_W * CHANNELS, inputs += TILE_W * STRIDE_W * CHANNELS;
        }
        if (++p == OUT_HEIGHT) p = 0, n++;
    }

    __shared__ float totals[SLICE * TAPS];  // [channel][tap], as the filter is
#pragma unroll
    for (int i = 0; i < LANES * TAPS_W; i++) totals[(slot + i / TAPS_W) * TAPS + r * TAPS_W + i % TAPS_W] = sums[i % TAPS_W][i / TAPS_W];
    __syncthreads();
    for (int i = threadIdx.x; i < SLICE * TAPS && first * TAPS + i < CHANNELS * TAPS; i += ACROSS * TAPS_H)
        partial[(part * CHANNELS + first) * TAPS + i] = totals[i];
}
