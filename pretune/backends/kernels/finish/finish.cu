// All that follows a product, in one pass. Each thread takes SPAN neighbouring columns of a row. Source and target may
// be the same memory. A tensor is a Matrix of its type, its strides, and how many elements move at once.

template <class T, long long BATCH_STRIDE, long long ROW_STRIDE, int COLUMN_STRIDE, int WIDTH> struct Matrix {
    T* data;

    T* start(${const Sizes& sizes, }offset_t batch, offset_t row) const { return data + batch * ${BATCH_STRIDE|sizes.at[BATCH_STRIDE]} + row * ${ROW_STRIDE|sizes.at[ROW_STRIDE]}; }

    void load(${const Sizes& sizes, }REAL (&values)[SPAN], offset_t batch, offset_t row, offset_t column) const {
#pragma unroll
        for (int j = 0; j < SPAN; j += WIDTH) {
            Pack<T, WIDTH> pack = {};
            if (COLUMNS % SPAN == 0 || column + j < COLUMNS) pack = *(Pack<T, WIDTH>*)(start(${sizes, }batch, row) + (column + j) * COLUMN_STRIDE);
#pragma unroll
            for (int i = 0; i < WIDTH; i++) values[j + i] = widen(pack.at[i]);
        }
    }

    void add_to(${const Sizes& sizes, }REAL (&values)[SPAN], offset_t batch, offset_t row, offset_t column) const {
        REAL addend[SPAN];
        load(${sizes, }addend, batch, row, column);
#pragma unroll
        for (int j = 0; j < SPAN; j++) values[j] += addend[j];
    }

    void store(${const Sizes& sizes, }const REAL (&values)[SPAN], offset_t batch, offset_t row, offset_t column) const {
#pragma unroll
        for (int j = 0; j < SPAN; j += WIDTH) {
            Pack<T, WIDTH> pack;
#pragma unroll
            for (int i = 0; i < WIDTH; i++) narrow(pack.at[i], values[j + i]);
            if (COLUMNS % SPAN == 0 || column + j < COLUMNS) *(Pack<T, WIDTH>*)(start(${sizes, }batch, row) + column + j) = pack;
        }
    }
};

extern "C" __global__ void __launch_bounds__(256) pretune_finish(${const Sizes sizes, }PARAMETERS) {
    const position_t thread = (position_t)blockIdx.x * 256 + threadIdx.x, per_row = (COLUMNS + SPAN - 1) / SPAN;
    if (thread >= THREADS) return;
    const offset_t column = thread % per_row * SPAN, row = thread / per_row % ROWS, batch = thread / per_row / ROWS;
    REAL values[SPAN];
    source.load(${sizes, }values, batch, row, column);
#ifdef HAS_SCALE_A
#pragma unroll
    for (int j = 0; j < SPAN; j++) values[j] *= *scale_a.data * *scale_b.data;
#endif
#ifdef HAS_BEFORE
    before.add_to(${sizes, }values, batch, row, column);
#endif
#ifdef HAS_BIAS
    bias.add_to(${sizes, }values, batch, row, column);
#endif
#if defined(READS_MASK)
    const unsigned mask = aux.start(${sizes, }batch, row)[column / 8];
#pragma unroll
    for (int j = 0; j < SPAN; j++) values[j] = mask >> j & 1 ? values[j] : 0;
#elif defined(WRITES_MASK)
    unsigned mask = 0;
#pragma unroll
    for (int j = 0; j < SPAN; j++) mask |= (values[j] > 0) << j;
    aux.start(${sizes, }batch, row)[column / 8] = mask;
#elif defined(READS_AUX)
    REAL arguments[SPAN];
    aux.load(${sizes, }arguments, batch, row, column);
#pragma unroll
    for (int j = 0; j < SPAN; j++) values[j] *= gelu_slope(arguments[j]);
#elif defined(WRITES_AUX)
    aux.store(${sizes, }values, batch, row, column);
#endif
#pragma unroll
    for (int j = 0; j < SPAN; j++) values[j] = activate<ACTIVATION, REAL>(values[j], NEGATIVE_SLOPE);
#ifdef HAS_AFTER
    after.add_to(${sizes, }values, batch, row, column);
#endif
    target.store(${sizes, }values, batch, row, column);
}
