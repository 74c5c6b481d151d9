// Column sums, in a fixed order. A block takes 32 columns, with 32 threads to each.

extern "C" __global__ void __launch_bounds__(1024) pretune_sum(${const Sizes sizes, }const SOURCE* __restrict__ source, TARGET* __restrict__ target) {
    __shared__ REAL partial[32][33];
    const int across = ROW_STRIDE == 1 ? threadIdx.x / 32 : threadIdx.x % 32, down = ROW_STRIDE == 1 ? threadIdx.x % 32 : threadIdx.x / 32;
    const offset_t per_batch = (COLUMNS + 31) / 32, batch = blockIdx.x / per_batch, column = blockIdx.x % per_batch * 32 + across;
    REAL sum = 0;
    if (column < COLUMNS)
        for (offset_t row = down; row < ROWS; row += 32) sum += widen(source[batch * BATCH_STRIDE + row * ROW_STRIDE + column * COLUMN_STRIDE]);
    partial[across][down] = sum;
    __syncthreads();
    if (down == 0 && column < COLUMNS) {
        for (int other = 1; other < 32; other++) sum += partial[across][other];
        narrow(target[batch * COLUMNS + column], sum);
    }
}
