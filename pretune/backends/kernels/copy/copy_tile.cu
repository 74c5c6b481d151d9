// A transposing copy. The source runs along q and the target along p. Each thread loads P_WIDTH runs of Q_WIDTH
// elements, and stores them turned in its registers. A warp spans P_LANES by Q_LANES such tiles, so that both its
// loads and its stores fill whole memory sectors, with no shared memory.

struct Place { offset_t source, target; bool readable; };

inline Place place(${const Sizes& sizes, }position_t flat, offset_t Q_COUNTER, offset_t P_COUNTER) {
    COUNTERS
    return {SOURCE, TARGET, READABLE};
}

extern "C" __global__ void __launch_bounds__(256) pretune_transpose(${const Sizes sizes, }const WORD* __restrict__ source, WORD* __restrict__ target) {
    const position_t thread = (position_t)blockIdx.x * 256 + threadIdx.x, warp = thread / 32, lane = thread % 32;
    const position_t outer = warp / (P_WARPS * Q_WARPS), tile = warp % (P_WARPS * Q_WARPS);
    const position_t p_warp = P_FASTEST ? tile % P_WARPS : tile / Q_WARPS, q_warp = P_FASTEST ? tile / P_WARPS : tile % Q_WARPS;
    const offset_t p = (p_warp * P_LANES + lane / Q_LANES) * P_WIDTH, q = (q_warp * Q_LANES + lane % Q_LANES) * Q_WIDTH;
    if (outer >= OUTER || p >= P_EXTENT || q >= Q_EXTENT) return;
    Pack<WORD, Q_WIDTH> runs[P_WIDTH] = {};
#pragma unroll
    for (int i = 0; i < P_WIDTH; i++) {
        const Place from = place(${sizes, }outer, q, p + i);
        if (from.readable) runs[i] = *(const Pack<WORD, Q_WIDTH>*)(source + from.source);
    }
#pragma unroll
    for (int j = 0; j < Q_WIDTH; j++) {
        Pack<WORD, P_WIDTH> turned;
#pragma unroll
        for (int i = 0; i < P_WIDTH; i++) turned.at[i] = runs[i].at[j];
        *(Pack<WORD, P_WIDTH>*)(target + place(${sizes, }outer, q + j, p).target) = turned;
    }
}
