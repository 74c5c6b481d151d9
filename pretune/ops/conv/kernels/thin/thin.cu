// A forward convolution of few channels, with its epilogue. The block's filters stay in shared memory, in the order that
// mma takes them. A warp has STRIPS strips of 16 pixels, and all the filters. Filters or pixels are dealt out so that a
// thread ends with VECTOR neighbours in y.

typedef Pack<T, VECTOR> Results;
constexpr int STEPS = (ELEMENTS + STEP - 1) / STEP, EIGHTS = FILTERS / 8, ACROSS = TILE_W / 16;
constexpr int TOGETHER = LAST && VECTOR > 2 ? VECTOR / 2 : 1;  // eights of filters whose sums one store takes

// The filter of a column, and the pixel of a row, of an mma.
inline unsigned filter_of(unsigned eight, unsigned column) {
    return eight / TOGETHER * TOGETHER * 8 + column / 2 * TOGETHER * 2 + eight % TOGETHER * 2 + column % 2;
}
inline unsigned pixel_of(unsigned row, unsigned half) { return !LAST && VECTOR == 2 ? 2 * row + half : row + 8 * half; }

// The compiler would take a plain store apart.
inline void write(T* at, const Results& results) {
    const unsigned* const words = (const unsigned*)&results;
    if constexpr (sizeof results == 16) __stwb((uint4*)at, uint4{words[0], words[1], words[2], words[3]});
    else if constexpr (sizeof results == 8) __stwb((uint2*)at, uint2{words[0], words[1]});
    else if constexpr (sizeof results == 4) *(unsigned*)at = words[0];
    else *at = results.at[0];
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) pretune_thin(
    const Shape shape, const T* __restrict__ x, const T* __restrict__ w, T* __restrict__ y AND_EPILOGUE
) {
    typedef Pack<int, 2 * PER_WORD> Terms;  // a thread's in one step: every fourth
    extern __shared__ __align__(16) u8 memory[];
    Columns* const weights = (Columns*)memory;                     // [step][eight][lane]
    Terms* const terms = (Terms*)(weights + STEPS * EIGHTS * 32);  // [step][lane % 4]
    float* const biases = (float*)(terms + STEPS * 4);
    T* const staged = (T*)(biases + FILTERS);
    const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const Slice slice;

    Input input;
    const auto fetch = [&](const Tile& tile) { input.fetch(x, shape, slice, tile); };
    fetch(Tile(shape, blockIdx.x / SLICES));
#pragma unroll 8
    for (unsigned place = threadIdx.x; place < STEPS * EIGHTS * 32; place += THREADS) {
        const unsigned f = filter_of(place / 32 % EIGHTS, lane / 4), first = place / 32 / EIGHTS * STEP + lane % 4;
        const T* const filter = w + slice.weight_at(f, 0) + first;
        Columns columns = {};
#pragma unroll
        for (int i = 0; i < 2 * PER_WORD; i++)
            if (slice.has(f) && first + 4 * i < ELEMENTS) columns.at[i / PER_WORD] |= bits_at(filter + 4 * i) << 16 * (i % PER_WORD);
        weights[place] = {{rounded(columns.at[0]), rounded(columns.at[1])}};
    }
    for (unsigned e = threadIdx.x; e < STEPS * STEP; e += THREADS) terms[e / STEP * 4 + e % 4].at[e % STEP / 4] = element_at(e);
#if BIAS
    if (threadIdx.x < FILTERS && slice.has(threadIdx.x)) biases[threadIdx.x] = widen(bias[slice.filter + threadIdx.x]);
#endif

    const unsigned down = warp * STRIPS / ACROSS, across = warp * STRIPS % ACROSS * 16 + pixel_of(lane / 4, 0);
    for_each_tile(shape, fetch, [&] { input.store(staged); }, [&](const Tile& tile) {
        float sums[STRIPS][EIGHTS][4] = {};
        const auto add = [&](int step, int elements) {
            const Terms mine = terms[step * 4 + lane % 4];
            Rows pixels[STRIPS];
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++)
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const T* const patch = staged + pixel_at(down, across) + pixel_at(strip / ACROSS, strip % ACROSS * 16 + pixel_of(0, i % 2));
                    const int first = i / 2 * PER_WORD, second = first + PER_WORD - 1;
                    const auto has = [&](int term) { return elements == STEP || lane % 4 + 4 * term < elements; };
                    pixels[strip].at[i] = word_of(patch + mine.at[first], patch + mine.at[second], taking(has(first), has(second)));
                }
#pragma unroll
            for (int eight = 0; eight < EIGHTS; eight++) {
                const Columns columns = weights[(step * EIGHTS + eight) * 32 + lane];
#pragma unroll
                for (int strip = 0; strip < STRIPS; strip++) mma(sums[strip][eight], pixels[strip], columns);
            }
        };
#pragma unroll 2
        for (int step = 0; step < ELEMENTS / STEP; step++) add(step, STEP);
        if (ELEMENTS % STEP) add(STEPS - 1, ELEMENTS % STEP);

        const long long start = tile.start(shape, slice);
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++)
#pragma unroll
            for (int first = 0; first < 4 * EIGHTS; first += VECTOR) {
                // Sum i of a strip is of half `i / HALF % 2` of its pixels, and of the thread's filter `of(i)`.
                constexpr int HALF = LAST ? 2 * EIGHTS : 1;
                const auto of = [](int i) { return LAST ? i % HALF : i / 2; };
                const auto filter = [&](int i) { return filter_of(of(i) / 2, lane % 4 * 2 + of(i) % 2); };
                const int p = down + strip / ACROSS, q = across + strip % ACROSS * 16 + pixel_of(0, first / HALF % 2);
                if (!tile.has(shape, p, q) || !slice.has(filter(first))) continue;
                const long long place = start + Tile::offset(shape, filter(first), p, q);
#if RESIDUAL
                const Results skipped = *(const Results*)(residual + place);
#else
                const Results skipped = {};
#endif
                Results results;
#pragma unroll
                for (int j = 0, i = first; j < VECTOR; j++, i++) {
                    float value = sums[strip][of(i) / 2][i / HALF % 2 * 2 + of(i) % 2];
                    if (BIAS) value += biases[filter(i)];
                    narrow(results.at[j], finished(value, widen(skipped.at[j])));
                }
                write(y + place, results);
            }
    });
}
