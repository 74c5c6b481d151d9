// A forward convolution of up to 64 channels, with its epilogue. The block's filters stay in shared memory, and fill a
// product's 64 rows. Its columns are the tile's pixels, SPAN_W to a row, so those in the halo are computed and dropped.
// Two warpgroups take turns at the tensor cores: while one multiplies, the other writes a tile and fetches its next.

constexpr int STEPS = (GROUP_CHANNELS + 15) / 16, WEIGHT_LINES = TAPS * 64;

// The filter of a row, such that a thread ends with four neighbours in y.
inline unsigned filter_of(unsigned row) { return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2; }

// Of 8 by 8 values, two to a lane.
inline unsigned transposed(unsigned pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

inline void meet(int barrier, int threads) { asm volatile("bar.sync %0, %1;" :: "r"(barrier), "r"(threads) : "memory"); }

extern "C" __global__ void __launch_bounds__(256, 1) pretune_halo(
    const Shape shape, const T* __restrict__ x, const T* __restrict__ w, T* __restrict__ y AND_EPILOGUE
) {
    extern __shared__ __align__(1024) u8 memory[];
    const int side = __shfl_sync(0xffffffff, threadIdx.x / 128, 0), turns = turns_of(shape);
    const int own_barrier = 1 + side, own_turn = 3 + side, other_turn = 4 - side;
    u8* const staged = memory + (WEIGHT_LINES + side * STAGE_LINES) * 128;
    const Slice slice;

#pragma unroll
    for (int first = 0; first < WEIGHT_LINES; first += 32) {
        const unsigned line = first + threadIdx.x % 256 / 8, f = filter_of(line % 64), c = threadIdx.x % 8 * 8;
        copy_vector(memory, line, w, ((slice.filter + f) * TAPS + line / 64) * GROUP_CHANNELS + c, slice.has_filter(f) && slice.has_channel(c));
    }
    commit_copies();
    Tile next(shape, side);
    if (side < turns) copy_input<128>(staged, x, shape, slice, next);
    commit_copies();
    const unsigned first_row = threadIdx.x % 128 / 32 * 16, lane = threadIdx.x % 32, f = first_row + lane % 4 * 4;
    float biases[2] = {};
#if BIAS
#pragma unroll
    for (int half = 0; half < 2; half++)
        if (const unsigned own = filter_of(first_row + half * 8 + lane / 4); slice.has_filter(own)) biases[half] = widen(bias[slice.filter + own]);
#endif
    await_copies<1>();
    __syncthreads();

#pragma unroll 1
    for (int turn = side; turn < turns; turn += 2) {
        await_copies<0>();
        meet(turn ? own_turn : own_barrier, turn ? 256 : 128);
        float sums[SUMS];
        begin_products(sums);
#pragma unroll
        for (int i = 0; i < TAPS * STEPS; i++) {
            const int tap = i / STEPS, shift = tap / TAPS_W * DILATION_H * SPAN_W + tap % TAPS_W * DILATION_W;
            multiply(sums, descriptor(address_of(memory) + tap * 64 * LINE + i % STEPS * 2), descriptor(address_of(staged) + shift * LINE + i % STEPS * 2), i);
        }
        commit_products();
        if (turn + 1 < turns) asm volatile("bar.arrive %0, 256;" :: "r"(other_turn) : "memory");
        await_products(sums);

        const Tile tile = next;
        if (turn + 2 < turns) {
            meet(own_barrier, 128);
            copy_input<128>(staged, x, shape, slice, next = Tile(shape, turn + 2));
            commit_copies();
        }
        const long long corner = (((long long)tile.n * shape.out_height + tile.p) * shape.out_width + tile.q) * ALL_FILTERS + (slice.filter + f);
        const unsigned rows = slice.has_filter(f) ? min(TILE_H, shape.out_height - tile.p) : 0, columns = min(TILE_W, shape.out_width - tile.q);
#pragma unroll
        for (int eight = 0; eight < SUMS / 4; eight++) {
            const unsigned pixel = 8 * eight + lane / 4, down = pixel / SPAN_W, across = pixel % SPAN_W;
            const bool is_there = down < rows && across < columns;
            const long long place = corner + (down * shape.out_width + across) * ALL_FILTERS;
            Pack<unsigned, 2> skipped = {}, results;
#if RESIDUAL
            if (is_there) skipped = *(const Pack<unsigned, 2>*)(residual + place);
#endif
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const unsigned own = RESIDUAL ? transposed(skipped.at[half]) : 0;
                float values[2];
#pragma unroll
                for (int j = 0; j < 2; j++) {
                    const float added = widen(T{(unsigned short)(own >> 16 * j)});
                    float value = sums[4 * eight + 2 * half + j];
                    if (BIAS) value += biases[half];
                    values[j] = finished(value, added);
                }
                asm("cvt.rn." PAIR ".f32 %0, %2, %1;" : "=r"(results.at[half]) : "f"(values[0]), "f"(values[1]));
                results.at[half] = transposed(results.at[half]);
            }
            if (is_there) __stwb((uint2*)(y + place), uint2{results.at[0], results.at[1]});
        }
    }
}
