// Pooling straight from its definition, one element of the target for each thread, with any window.
typedef ELEMENT T;
typedef long long i64;

struct Axis {
    offset_t size, outputs, window, stride, before, after;
    offset_t start(offset_t output) const { return output * stride - before; }
    // The sources of a target are from begin up to end.
    offset_t begin(offset_t at) const { return BACKWARD ? (at + before < window ? 0 : (at + before - window) / stride + 1) : max(start(at), (offset_t)0); }
    offset_t end(offset_t at) const { return BACKWARD ? min((at + before) / stride + 1, outputs) : min(start(at) + window, size); }
    offset_t count(offset_t output) const {
        const offset_t stop = start(output) + window;
        return COUNT_PADDING ? min(stop, size + after) - start(output) : min(stop, size) - max(start(output), (offset_t)0);
    }
};

extern "C" __global__ void __launch_bounds__(BLOCK) pretune_pool_loop(${const Sizes sizes, }
    const T* __restrict__ source,
#if MAXIMUM && BACKWARD
    const i64* __restrict__ indices,
#endif
    T* __restrict__ target
#if MAXIMUM && !BACKWARD
    , i64* __restrict__ indices
#endif
) {
    ${constexpr|const} Axis D = {D_AXIS}, H = {H_AXIS}, W = {W_AXIS};
    ${constexpr|const} offset_t DEPTH = BACKWARD ? D.outputs : D.size, HEIGHT = BACKWARD ? H.outputs : H.size, WIDTH = BACKWARD ? W.outputs : W.size;
    const position_t element = (position_t)blockIdx.x * BLOCK + threadIdx.x;
    if (element >= THREADS) return;
    position_t rest = element;
    COUNTERS
    REAL kept = MAXIMUM && !BACKWARD ? __uint_as_float(0xff800000) : 0;
    offset_t place = (D.begin(i1) * HEIGHT + H.begin(i2)) * WIDTH + W.begin(i3);
    for (offset_t d = D.begin(i1); d < D.end(i1); d++)
        for (offset_t h = H.begin(i2); h < H.end(i2); h++)
            for (offset_t w = W.begin(i3); w < W.end(i3); w++) {
                const offset_t pixel = (d * HEIGHT + h) * WIDTH + w, at = (i0 * DEPTH * HEIGHT * WIDTH + pixel) * CHANNELS + i4;
                const REAL value = widen(source[at]);
#if !MAXIMUM
                kept += BACKWARD ? value / (D.count(d) * H.count(h) * W.count(w)) : value;
#elif BACKWARD
                if (indices[at] == (i1 * H.size + i2) * W.size + i3) kept += value;
#else
                if (value > kept || value != value) kept = value, place = pixel;
#endif
            }
    narrow(target[element], MAXIMUM || BACKWARD ? kept : kept / (D.count(i1) * H.count(i2) * W.count(i3)));
#if MAXIMUM && !BACKWARD
    if (indices) indices[element] = place;
#endif
}
