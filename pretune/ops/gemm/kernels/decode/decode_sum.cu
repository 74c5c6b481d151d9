// How the decode kernels end. A tile of the product is a list of fragments, each four sums to a lane, and k is shared
// among SHARES warps of each of a cluster's SPLIT blocks. Every share of a fragment goes to the shared memory of the
// block that owns it, which adds them up in a fixed order and applies the epilogue.

struct Shape { int m, n, k_bytes, a_pitch, b_pitch, ldd; };  // pitches are in bytes

struct Operands {
    const u8* a;
    const u8* b;
    RESULT* d;
#if BIAS
    const RESULT* bias;
#endif
#if SCALED
    const float* scale_a;
    const float* scale_b;
#endif
};

#if SPLIT > 1
#define CLUSTERED __cluster_dims__(SPLIT, 1, 1)
#else
#define CLUSTERED
#endif

typedef Pack<float, 4> Fragment;
constexpr int OWNED = (FRAGMENTS + SPLIT - 1) / SPLIT, SLOTS = SPLIT * SHARES;

inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__shared__ unsigned long long arrivals;  // a barrier that counts the bytes which have reached the inbox

struct Tile {
    const Operands operands;
    const Shape shape;
    Fragment* const inbox;  // [slot][owned fragment][lane]
    int rank, first_token, first_column;
    float bias = 0, row_scale = 1, column_scale = 1;  // one of each to a thread, loaded while the product runs

    Tile(const Operands operands, const Shape shape, void* inbox) : operands(operands), shape(shape), inbox((Fragment*)inbox) {
        const unsigned tile = blockIdx.x / SPLIT, tiles_down = (shape.m + TOKENS - 1) / TOKENS;
        rank = blockIdx.x % SPLIT;
        first_token = tiles_down == 1 ? 0 : tile % tiles_down * TOKENS;
        first_column = (tiles_down == 1 ? tile : tile / tiles_down) * COLUMNS;
    }

    void begin() {
#if SPLIT > 1
        if (threadIdx.x == 0)
            asm volatile(
                "mbarrier.init.shared.b64 [%0], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1; fence.mbarrier_init.release.cluster;"
                :: "r"(shared_address(&arrivals)), "r"((FRAGMENTS + SPLIT - 1 - rank) / SPLIT * SLOTS * 32 * 16) : "memory");
        asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");  // this block may now be sent to
#endif
        const int column = min(first_column + (int)(threadIdx.x % COLUMNS), shape.n - 1);
#if BIAS
        bias = widen(operands.bias[column]);
#endif
#if SCALED
        row_scale = operands.scale_a[ROW_SCALES ? min(first_token + (int)(threadIdx.x % TOKENS), shape.m - 1) : 0];
        column_scale = operands.scale_b[ROW_SCALES ? column : 0];
#endif
    }

    // The calling warp holds share `share` of the fragments from `first` on. `place` gives an element's token and column.
    template <int COUNT, class Place> void finish(const float (&sums)[COUNT], int first, int share, Place place) {
        __shared__ float biases[COLUMNS], column_scales[COLUMNS], row_scales[TOKENS];
        if (BIAS && threadIdx.x < COLUMNS) biases[threadIdx.x] = bias;
        if (ROW_SCALES && threadIdx.x < COLUMNS) column_scales[threadIdx.x] = column_scale;
        if (ROW_SCALES && threadIdx.x < TOKENS) row_scales[threadIdx.x] = row_scale;
        RESULT* const corner = operands.d + (long long)first_token * shape.ldd + first_column;
        const auto write = [&](unsigned fragment, const float* totals) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int2 at = place(fragment, i);
                const bool is_there = at.x < min(TOKENS, shape.m - first_token) && at.y < shape.n - first_column;
                RESULT* const result = corner + (at.x * shape.ldd + at.y);
                float value = totals[i];
                if (SCALED) value *= ROW_SCALES ? row_scales[at.x % TOKENS] * column_scales[at.y] : row_scale * column_scale;
                if (BIAS) value += biases[at.y];
                if (ACCUMULATE && is_there) value += widen(*result);
                RESULT rounded;
                narrow(rounded, activate<ACTIVATION, float>(value, 0));
                if (is_there) *result = rounded;
            }
        };
        if constexpr (SLOTS == 1) {
            if (BIAS || ROW_SCALES) __syncthreads();
#pragma unroll
            for (int i = 0; i < COUNT / 4; i++) write(first + i, sums + 4 * i);
        } else {
            send(sums, first, share);
#pragma unroll 1
            for (unsigned owned = threadIdx.x / 32; owned * SPLIT + rank < FRAGMENTS; owned += THREADS / 32) {
                float totals[4] = {};
#pragma unroll
                for (int slot = 0; slot < SLOTS; slot++) {
                    const Fragment part = inbox[(slot * OWNED + owned) * 32 + threadIdx.x % 32];
#pragma unroll
                    for (int i = 0; i < 4; i++) totals[i] += part.at[i];
                }
                write(owned * SPLIT + rank, totals);
            }
        }
    }

    template <int COUNT> void send(const float (&sums)[COUNT], unsigned first, int share) {
#if SPLIT > 1
        asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
#pragma unroll
        for (int i = 0; i < COUNT / 4; i++) {
            Fragment* const slot = inbox + ((rank * SHARES + share) * OWNED + (first + i) / SPLIT) * 32 + threadIdx.x % 32;
            const float* const part = sums + 4 * i;
#if SPLIT > 1
            asm volatile(
                "{ .reg .u32 slot, barrier; mapa.shared::cluster.u32 slot, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
                "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [slot], {%3, %4, %5, %6}, [barrier]; }"
                :: "r"(shared_address(slot)), "r"(shared_address(&arrivals)), "r"((first + i) % SPLIT),
                   "f"(part[0]), "f"(part[1]), "f"(part[2]), "f"(part[3]) : "memory");
#else
            *slot = {{part[0], part[1], part[2], part[3]}};
#endif
        }
        if (SPLIT == 1 || BIAS || ROW_SCALES) __syncthreads();
#if SPLIT > 1
        for (unsigned arrived = 0; !arrived;)
            asm volatile(
                "{ .reg .pred done; mbarrier.try_wait.parity.shared.b64 done, [%1], 0; selp.u32 %0, 1, 0, done; }"
                : "=r"(arrived) : "r"(shared_address(&arrivals)) : "memory");
#endif
    }
};
