// The float64 reference: one block for each point, straight from the problem's definition.

extern "C" __global__ void __launch_bounds__(256) contraction(
    FACTORS, const unsigned long long* points, double* results
) {
    __shared__ double sums[256], squares[256];
    position_t point = points[blockIdx.x];
    KEPT_COUNTERS
    double sum = 0, square = 0;
    for (position_t next = threadIdx.x; next < TERMS; next += blockDim.x) {
        position_t term = next;
        SUMMED_COUNTERS
        if (INSIDE) {
            const double product = TERM;
            sum += product;
            square += product * product;
        }
    }
    sums[threadIdx.x] = sum;
    squares[threadIdx.x] = square;
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int other = 1; other < blockDim.x; other++) sum += sums[other], square += squares[other];
        results[2 * blockIdx.x] = sum;
        results[2 * blockIdx.x + 1] = sqrt(square);
    }
}
