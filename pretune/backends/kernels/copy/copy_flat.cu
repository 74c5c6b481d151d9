// Each thread gathers WIDTH neighbouring elements of the target and stores them at once, CHUNKS times over.
// The counters are split by constant divisors, so the compiler folds what the elements have in common.

typedef Pack<WORD, WORDS> Element;

struct Place { offset_t source, target; bool readable, writable; };

inline Place place(${const Sizes& sizes, }position_t flat) {
    COUNTERS
    return {SOURCE, TARGET, READABLE, WRITABLE};
}

extern "C" __global__ void __launch_bounds__(256) pretune_copy(${const Sizes sizes, }const Element* __restrict__ source, Element* __restrict__ target) {
    const position_t start = (position_t)blockIdx.x * (256 * CHUNKS) + threadIdx.x;
    Pack<Element, WIDTH> values[CHUNKS] = {};
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        const position_t first = (start + chunk * 256) * WIDTH;
#pragma unroll
        for (int j = 0; j < WIDTH; j++) {
            const Place from = place(${sizes, }first + j);
            if (first + (TOTAL % WIDTH ? j : 0) < TOTAL && from.readable) values[chunk].at[j] = source[from.source];
        }
    }
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        const position_t first = (start + chunk * 256) * WIDTH;
        const Place to = place(${sizes, }first);
        if (first + WIDTH <= TOTAL) {
            if (to.writable) *(Pack<Element, WIDTH>*)(target + to.target) = values[chunk];
        } else {
#pragma unroll
            for (int j = 0; j < ${TOTAL % WIDTH|WIDTH - 1}; j++)${ if (j < TOTAL % WIDTH)}
                if (first < TOTAL) target[to.target + j] = values[chunk].at[j];
        }
    }
}
