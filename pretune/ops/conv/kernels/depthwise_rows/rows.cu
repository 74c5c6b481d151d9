// Reading a run of a row in whole vectors, for the channels-first depthwise kernels.

typedef ELEMENT T;
constexpr int PER_WORD = 4 / sizeof(T), PER_VECTOR = 16 / sizeof(T);

constexpr int floor_div(int a, int b) { return a >= 0 ? a / b : -((b - 1 - a) / b); }

inline float unpack(const f32*, const unsigned* words, int i) { return __uint_as_float(words[i]); }
inline float unpack(const f16*, const unsigned* words, int i) { return widen(f16{(unsigned short)(words[i / 2] >> i % 2 * 16)}); }
inline float unpack(const bf16*, const unsigned* words, int i) { return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16); }

// row[at + FIRST] onwards, with zeros outside [0, width). A row that is not there has the width 0.
// `row`, `at` and `width` are multiples of ALIGNED elements. Where that is 0 nothing is promised: the vectors that
// hold the run are loaded from their own aligned addresses, and shifted into place.
template <int FIRST, int ALIGNED, int SPAN>
inline void read_run(float (&run)[SPAN], const T* __restrict__ row, offset_t at, offset_t width, bool is_there) {
    if constexpr (ALIGNED == 1) {
#pragma unroll
        for (int i = 0; i < SPAN; i++) {
            T value = {};
            if (is_there && (position_t)(at + FIRST + i) < width) value = row[at + FIRST + i];
            run[i] = widen(value);
        }
    } else if constexpr (ALIGNED > 1) {
        typedef Pack<unsigned, ALIGNED / PER_WORD> Words;
        constexpr int START = floor_div(FIRST, ALIGNED) * ALIGNED, LOADS = (FIRST - START + SPAN + ALIGNED - 1) / ALIGNED;
        Words loaded[LOADS] = {};
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            if (is_there && (position_t)(at + START + i * ALIGNED) < width) loaded[i] = *(const Words*)(row + at + START + i * ALIGNED);
#pragma unroll
        for (int i = 0; i < SPAN; i++) run[i] = unpack(row, loaded[(FIRST - START + i) / ALIGNED].at, (FIRST - START + i) % ALIGNED);
    } else {
        typedef Pack<unsigned, 4> Words;
        constexpr int WORDS = (SPAN + PER_WORD - 1) / PER_WORD, LOADS = (SPAN + 2 * PER_VECTOR - 2) / PER_VECTOR;
        const offset_t start = at + FIRST;
        const int skew = (unsigned long long)(row + start) % 16;
        unsigned words[4 * LOADS + 4] = {};
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const offset_t first = start - skew / (int)sizeof(T) + i * PER_VECTOR;
            Words loaded = {};
            if (is_there && first > -PER_VECTOR && first < width) loaded = *(const Words*)(row + first);
#pragma unroll
            for (int j = 0; j < 4; j++) words[4 * i + j] = loaded.at[j];
        }
#pragma unroll
        for (int i = 0; i < WORDS + 2; i++) words[i] = skew & 8 ? words[i + 2] : words[i];
#pragma unroll
        for (int i = 0; i < WORDS + 1; i++) words[i] = skew & 4 ? words[i + 1] : words[i];
#pragma unroll
        for (int i = 0; i < WORDS; i++) {
            const bool low = (position_t)(start + i * PER_WORD) < width, high = (position_t)(start + (i + 1) * PER_WORD - 1) < width;
            if (PER_WORD > 1) words[i] = __funnelshift_r(words[i], words[i + 1], 8 * skew);  // which counts modulo 32
            words[i] &= (low ? 0xffffu : 0) | (high ? 0xffff0000u : 0);
        }
#pragma unroll
        for (int i = 0; i < SPAN; i++) run[i] = unpack(row, words, i);
    }
}

// As words, or the compiler may store 16-bit elements one by one.
template <int N> inline void write_run(T* place, const Pack<T, N>& run) {
    if constexpr (N < PER_WORD) *place = run.at[0];
    else {
        Pack<unsigned, N / PER_WORD> words;
        memcpy(&words, &run, sizeof run);
        *(Pack<unsigned, N / PER_WORD>*)place = words;
    }
}

// Small filters gain from all the registers that the compiler wants, and large ones from more blocks to an SM.
#if TAPS_H * TAPS_W <= 9
#define BOUNDED __launch_bounds__(128, 1)
#else
#define BOUNDED __launch_bounds__(128)
#endif
