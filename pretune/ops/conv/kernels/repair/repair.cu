// Compute each NaN of a convolution's result again, from the definition. A plan that multiplies by added zeros turns an
// infinity or NaN in its input into NaN in results that do not depend on it, and harms no others.
// LANES lanes of a warp look at VECTOR results each. The whole warp then shares the terms of each NaN that they found.

typedef ELEMENT T;
typedef long long i64;

struct Shape { int batch, input[3], output[3]; };
struct Place { int first, second, at[3]; };  // sample and channel, or filter and channel; then pixel or tap
struct Axes { int at[3]; };

constexpr Axes TAPS = {TAPS_DHW}, STRIDE = {STRIDE_DHW}, DILATION = {DILATION_DHW}, PAD = {PAD_DHW};
constexpr int FORWARD = 0, OF_DATA = 1, OF_FILTER = 2;

inline i64 volume(const int* sizes) { return (i64)sizes[0] * sizes[1] * sizes[2]; }

inline Place place_of(i64 offset, int seconds, const int* sizes) {
    Place place;
    if (LAST) place.second = offset % seconds, offset /= seconds;
#pragma unroll
    for (int axis = 2; axis >= 0; axis--) place.at[axis] = offset % sizes[axis], offset /= sizes[axis];
    if (!LAST) place.second = offset % seconds, offset /= seconds;
    place.first = offset;
    return place;
}

inline REAL element(const T* tensor, int first, int second, const int* at, int seconds, const int* sizes) {
    const i64 pixel = ((i64)at[0] * sizes[1] + at[1]) * sizes[2] + at[2];
    return widen(tensor[LAST ? (first * volume(sizes) + pixel) * seconds + second : ((i64)first * seconds + second) * volume(sizes) + pixel]);
}

// Every lane gets the sum for one element of the result.
inline REAL sum_for(const Shape& shape, const Place& result, const T* first, const T* second) {
    constexpr Axes taps = TAPS, stride = STRIDE, dilation = DILATION, pad = PAD;
    const int* const sizes = DIRECTION == OF_FILTER ? shape.output : taps.at;
    const int count = DIRECTION == FORWARD ? GROUP_CHANNELS : DIRECTION == OF_DATA ? GROUP_FILTERS : 1;
    const int group = DIRECTION == OF_FILTER ? result.first / GROUP_FILTERS : result.second / (DIRECTION == OF_DATA ? GROUP_CHANNELS : GROUP_FILTERS);
    const i64 terms = volume(sizes) * (DIRECTION == OF_FILTER ? shape.batch : count);
    REAL sum = 0;
#pragma unroll 1
    for (i64 start = 0; start < terms && !__any_sync(~0u, sum != sum); start += 32) {
        const Place term = place_of(start + threadIdx.x % 32, count, sizes);
        const int *const tap = DIRECTION == OF_FILTER ? result.at : term.at, *const pixel = DIRECTION == OF_FILTER ? term.at : result.at;
        bool is_there = start + threadIdx.x % 32 < terms;
        int other[3];  // in x, or for a data gradient in dy
#pragma unroll
        for (int axis = 0; axis < 3; axis++) {
            const int reach = tap[axis] * dilation.at[axis] - pad.at[axis];
            other[axis] = DIRECTION == OF_DATA ? pixel[axis] - reach : pixel[axis] * stride.at[axis] + reach;
            if (DIRECTION == OF_DATA) other[axis] = other[axis] % stride.at[axis] ? -1 : other[axis] / stride.at[axis];
            is_there &= (unsigned)other[axis] < (DIRECTION == OF_DATA ? shape.output : shape.input)[axis];
        }
        if (!is_there) continue;
        const int n = DIRECTION == OF_FILTER ? term.first : result.first;
        const int f = DIRECTION == FORWARD ? result.second : DIRECTION == OF_DATA ? group * GROUP_FILTERS + term.second : result.first;
        const int c = DIRECTION == FORWARD ? term.second : result.second % GROUP_CHANNELS;
        const auto of_x = [&] { return element(first, n, group * GROUP_CHANNELS + c, other, GROUPS * GROUP_CHANNELS, shape.input); };
        const auto of_y = [&](const T* y, const int* at) { return element(y, n, f, at, GROUPS * GROUP_FILTERS, shape.output); };
        const REAL factor = DIRECTION == OF_FILTER ? of_y(second, pixel) : element(second, f, c, tap, GROUP_CHANNELS, taps.at);
        sum += (DIRECTION == OF_DATA ? of_y(first, other) : of_x()) * factor;
    }
    for (int apart = 16; apart; apart /= 2) sum += __shfl_xor_sync(~0u, sum, apart);
    return sum;
}

extern "C" __global__ void __launch_bounds__(256, 6) pretune_repair(
    const Shape shape, const T* __restrict__ first, const T* __restrict__ second, T* result AND_EPILOGUE
) {
    constexpr Axes taps = TAPS;
    const int* const sizes = DIRECTION == FORWARD ? shape.output : DIRECTION == OF_DATA ? shape.input : taps.at;
    const int seconds = DIRECTION == FORWARD ? GROUPS * GROUP_FILTERS : DIRECTION == OF_DATA ? GROUPS * GROUP_CHANNELS : GROUP_CHANNELS;
    const i64 size = volume(sizes) * seconds * (DIRECTION == OF_FILTER ? GROUPS * GROUP_FILTERS : shape.batch);
    const int lane = threadIdx.x % 32;
    const i64 start = ((i64)blockIdx.x * 8 + threadIdx.x / 32) * (ROUNDS * LANES * VECTOR);

    Pack<T, VECTOR> found[ROUNDS] = {};
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        const i64 mine = start + (round * LANES + lane) * VECTOR;
        if (lane < LANES && mine + VECTOR <= size) found[round] = *(const Pack<T, VECTOR>*)(result + mine);
        else if (lane < LANES && mine < size) narrow(found[round].at[0], __int_as_float(0x7fffffff));  // the rest is looked at below
    }
    REAL total = 0;
#pragma unroll
    for (int i = 0; i < ROUNDS * VECTOR; i++) total += widen(found[i / VECTOR].at[i % VECTOR]);
    if (!__any_sync(~0u, total != total)) return;

    const i64 end = min(size, start + ROUNDS * LANES * VECTOR);
#pragma unroll 1
    for (i64 run = start; run < end; run += 32) {
        const REAL seen = run + lane < end ? widen(result[run + lane]) : 0;
#pragma unroll 1
        for (unsigned left = __ballot_sync(~0u, seen != seen); left; left &= left - 1) {
            const i64 offset = run + __ffs(left) - 1;
            const Place place = place_of(offset, seconds, sizes);
            REAL value = sum_for(shape, place, first, second), skipped = 0;
#if BIAS
            value += widen(bias[place.second]);
#endif
#if RESIDUAL
            skipped = widen(residual[offset]);
#endif
            value = activate<ACTIVATION, REAL>(RESIDUAL == 1 ? value + skipped : value, NEGATIVE_SLOPE);
            if (lane == 0) narrow(result[offset], RESIDUAL == 2 ? value + skipped : value);
        }
    }
}
