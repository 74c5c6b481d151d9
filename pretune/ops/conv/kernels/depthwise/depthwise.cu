// A depthwise forward convolution with its epilogue. Each thread keeps a tile of TILE_H by TILE_W pixels of LANES
// channels in registers, and reads each input under the tile once.

typedef ELEMENT T;
typedef Pack<T, LANES> Channels;

struct Tensor {
    offset_t n, c, h, w;
    constexpr offset_t at(offset_t i, offset_t j, offset_t k, offset_t l) const { return i * n + j * c + k * h + l * w; }
};

extern "C" __global__ void __launch_bounds__(128) pretune_depthwise(${const Sizes sizes, }
    const T* __restrict__ x, const T* __restrict__ w, T* __restrict__ y
#if BIAS
    , const T* __restrict__ bias
#endif
#if RESIDUAL
    , const T* __restrict__ residual
#endif
) {
    ${constexpr|const} Tensor X = {X_STRIDES}, W = {W_STRIDES}, Y = {Y_STRIDES};
    constexpr int SPAN_H = (TILE_H - 1) * STRIDE_H + (TAPS_H - 1) * DILATION_H + 1;
    constexpr int SPAN_W = (TILE_W - 1) * STRIDE_W + (TAPS_W - 1) * DILATION_W + 1;
    position_t thread = (position_t)blockIdx.x * 128 + threadIdx.x;
    if (thread >= THREADS) return;
    COUNTERS
    const offset_t n = i0, c = CHANNEL * LANES, p = ROW * TILE_H, q = COLUMN * TILE_W;
    const offset_t top = p * STRIDE_H - PAD_H, left = q * STRIDE_W - PAD_W;

    // The filter is [channel][tap] in either layout, so a thread's share is one run.
    constexpr int TAPS = TAPS_H * TAPS_W;
    T filter[LANES * TAPS];
#pragma unroll
    for (int i = 0; i < TAPS; i++) {
        const Channels some = ((const Channels*)(w + W.at(c, 0, 0, 0)))[i];
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) filter[i * LANES + lane] = some.at[lane];
    }

    float sums[TILE_H][TILE_W][LANES] = {};
#pragma unroll
    for (int down = 0; down < SPAN_H; down++) {
        Channels row[SPAN_W] = {};
#pragma unroll
        for (int across = 0; across < SPAN_W; across++)
            if ((position_t)(top + down) < HEIGHT && (position_t)(left + across) < WIDTH)
                row[across] = *(const Channels*)(x + X.at(n, c, top, left) + X.at(0, 0, down, across));
#pragma unroll
        for (int i = 0; i < TILE_H; i++) {
            const int reach = down - i * STRIDE_H, r = reach / DILATION_H;
            if (reach < 0 || reach % DILATION_H || r >= TAPS_H) continue;
#pragma unroll
            for (int s = 0; s < TAPS_W; s++)
#pragma unroll
                for (int j = 0; j < TILE_W; j++)
#pragma unroll
                    for (int lane = 0; lane < LANES; lane++)
                        sums[i][j][lane] += widen(row[j * STRIDE_W + s * DILATION_W].at[lane]) * widen(filter[lane * TAPS + r * TAPS_W + s]);
        }
    }

#if BIAS
    const Channels offsets = *(const Channels*)(bias + c);
#endif
#pragma unroll
    for (int i = 0; i < TILE_H; i++)
#pragma unroll
        for (int j = 0; j < TILE_W; j++) {
            if ((OUT_HEIGHT % TILE_H && p + i >= OUT_HEIGHT) || (OUT_WIDTH % TILE_W && q + j >= OUT_WIDTH)) continue;
            const offset_t place = Y.at(n, c, p, q) + Y.at(0, 0, i, j);
#if RESIDUAL
            const Channels skipped = *(const Channels*)(residual + place);
#endif
            Channels result;
#pragma unroll
            for (int lane = 0; lane < LANES; lane++) {
                float value = sums[i][j][lane];
#if BIAS
                value += widen(offsets.at[lane]);
#endif
#if RESIDUAL == 1
                value += widen(skipped.at[lane]);
#endif
                value = activate<ACTIVATION, float>(value, NEGATIVE_SLOPE);
#if RESIDUAL == 2
                value += widen(skipped.at[lane]);
#endif
                narrow(result.at[lane], value);
            }
            *(Channels*)(y + place) = result;
        }
}
