// Pooling in either direction, on tensors seen as [outer, depth, height, width, CHANNELS]. Each thread keeps a tile of
// its target, LANES channels deep, in registers, and reads each source element under the tile once. A backward tile is
// whole strides, so which source meets which target is known when this is compiled.
typedef ELEMENT T;
typedef long long i64;

struct Axis {
    offset_t size, outputs;
    int window, stride, before, after, tile;
    constexpr offset_t sources() const { return BACKWARD ? outputs : size; }
    constexpr offset_t targets() const { return BACKWARD ? size : outputs; }
    // A tile's sources run from first() to last(), counted from an origin that moves by step() with each tile.
    constexpr int step() const { return BACKWARD ? tile / stride : tile * stride; }
    constexpr int first() const { return BACKWARD ? -((window - 1 - before) / stride) : -before; }
    constexpr int last() const { return BACKWARD ? (tile - 1 + before) / stride : (tile - 1) * stride + window - 1 - before; }
    constexpr bool meets(int target, int source) const {
        return (unsigned)(BACKWARD ? target + before - source * stride : source + before - target * stride) < (unsigned)window;
    }
    // What the sum of an output's window is divided by. It is at least 1, for outputs that do not exist too.
    int count(offset_t output) const {
        const offset_t low = COUNT_PADDING ? -before : 0, high = size + (COUNT_PADDING ? after : 0), start = output * stride - before;
        if (low == -before && (outputs - 1) * stride - before + window <= high) return window;
        return max(min(start + window, high) - max(start, low), (offset_t)1);
    }
};

// N neighbours in memory, moved in pieces as wide as the pointers' alignment allows.
template <class E, int N> struct alignas(sizeof(E) * N < ALIGNMENT ? sizeof(E) * N : sizeof(E) < ALIGNMENT ? ALIGNMENT : sizeof(E)) Run { E at[N]; };

// One row of the sources under a tile. With one channel, LOAD_RUN pixels are loaded at once.
template <class E> struct Row {
    static constexpr int FIRST = -((LOAD_RUN - 1 - Axis{W_AXIS${_FIXED}}.first()) / LOAD_RUN * LOAD_RUN), RUNS = (Axis{W_AXIS${_FIXED}}.last() - FIRST) / LOAD_RUN + 1;
    Run<E, LOAD_RUN * LANES> runs[RUNS];

    Row(${const Sizes& sizes, }const E* origin, offset_t left, bool inside, E missing) {
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            const int column = FIRST + run * LOAD_RUN;
#pragma unroll
            for (int i = 0; i < LOAD_RUN * LANES; i++) runs[run].at[i] = missing;
            if (inside && (position_t)(left + column) < Axis{W_AXIS}.sources())
                runs[run] = *(const Run<E, LOAD_RUN * LANES>*)(origin + (offset_t)column * CHANNELS);
        }
    }
    E at(int column, int lane) const { return runs[(column - FIRST) / LOAD_RUN].at[(column - FIRST) % LOAD_RUN * LANES + lane]; }
};

// Sixteen bits cannot tell a quotient from the cheaper product.
inline REAL divided(REAL sum, int count) { return sizeof(T) == 2 ? sum * __fdividef(1.0f, count) : sum / count; }

#define EACH(i, from, to) _Pragma("unroll") for (int i = (from); i < (to); i++)

extern "C" __global__ void __launch_bounds__(BLOCK) pretune_pool(${const Sizes sizes, }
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
    position_t thread = (position_t)blockIdx.x * BLOCK + threadIdx.x;
    if (thread >= THREADS) return;
    COUNTERS
    const offset_t front = i1 * D.step(), top = i2 * H.step(), left = i3 * W.step();
    const offset_t from = (((i0 * D.sources() + front) * H.sources() + top) * W.sources() + left) * CHANNELS + i4 * LANES;
    const offset_t d0 = i1 * D.tile, h0 = i2 * H.tile, w0 = i3 * W.tile;
    // Indices are kept relative to the tile's origin in x.
    const offset_t origin = BACKWARD ? (d0 * H.size + h0) * W.size + w0 : (front * H.size + top) * W.size + left;

    const REAL least = MAXIMUM && !BACKWARD ? __uint_as_float(0xff800000) : 0;
    T missing;
    narrow(missing, least);
    REAL values[Axis{D_AXIS${_FIXED}}.tile][Axis{H_AXIS${_FIXED}}.tile][Axis{W_AXIS${_FIXED}}.tile][LANES];
    offset_t places[Axis{D_AXIS${_FIXED}}.tile][Axis{H_AXIS${_FIXED}}.tile][Axis{W_AXIS${_FIXED}}.tile][LANES];
    EACH(d, 0, D.tile) EACH(h, 0, H.tile) EACH(w, 0, W.tile) EACH(lane, 0, LANES) {
        values[d][h][w][lane] = least;
        places[d][h][w][lane] = (max((offset_t)(d * D.stride - D.before), -front) * H.size + max((offset_t)(h * H.stride - H.before), -top)) * W.size
            + max((offset_t)(w * W.stride - W.before), -left);
    }

    EACH(sd, D.first(), D.last() + 1) EACH(sh, H.first(), H.last() + 1) {
        const bool inside = (position_t)(front + sd) < D.sources() && (position_t)(top + sh) < H.sources();
        const offset_t start = from + (sd * H.sources() + sh) * W.sources() * CHANNELS;
        const Row<T> row(${sizes, }source + start, left, inside, missing);
#if MAXIMUM && BACKWARD
        const Row<i64> chosen(${sizes, }indices + start, left, inside, 0);
#endif
        EACH(sw, W.first(), W.last() + 1) EACH(lane, 0, LANES) {
            REAL value = widen(row.at(sw, lane));
            if (BACKWARD && !MAXIMUM) value = divided(value, D.count(front + sd) * H.count(top + sh) * W.count(left + sw));
            EACH(d, 0, D.tile) EACH(h, 0, H.tile) EACH(w, 0, W.tile) {
                if (!D.meets(d, sd) || !H.meets(h, sh) || !W.meets(w, sw)) continue;
                REAL& kept = values[d][h][w][lane];
#if !MAXIMUM
                kept += value;
#elif BACKWARD
                if ((offset_t)chosen.at(sw, lane) - origin == (d * H.size + h) * W.size + w) kept += value;
#else
                if (value > kept || value != value) kept = value, places[d][h][w][lane] = (sd * H.size + sh) * W.size + sw;
#endif
            }
        }
    }

    const offset_t to = (((i0 * D.targets() + d0) * H.targets() + h0) * W.targets() + w0) * CHANNELS + i4 * LANES;
    EACH(d, 0, D.tile) EACH(h, 0, H.tile) EACH(run, 0, W.tile / STORE_RUN) {
        const int first = run * STORE_RUN;
        if ((D.targets() % D.tile && d0 + d >= D.targets()) || (H.targets() % H.tile && h0 + h >= H.targets()) || (W.targets() % W.tile && w0 + first >= W.targets())) continue;
        const offset_t place = to + ((d * H.targets() + h) * W.targets() + first) * CHANNELS;
        Run<T, STORE_RUN * LANES> results;
        Run<i64, STORE_RUN * LANES> found;
        EACH(w, 0, STORE_RUN) EACH(lane, 0, LANES) {
            const REAL value = values[d][h][first + w][lane];
            narrow(results.at[w * LANES + lane], MAXIMUM || BACKWARD ? value : divided(value, D.count(d0 + d) * H.count(h0 + h) * W.count(w0 + first + w)));
            found.at[w * LANES + lane] = (position_t)(origin + places[d][h][first + w][lane]);
        }
        *(Run<T, STORE_RUN * LANES>*)(target + place) = results;
#if MAXIMUM && !BACKWARD
        if (indices) *(Run<i64, STORE_RUN * LANES>*)(indices + place) = found;
#endif
    }
}
