// A thread scales WIDTH neighbouring weights, and the first thread of each filter writes its bias.

struct Absent {};
template <class V> float read_or(const V* vector, position_t at, float) { return widen(vector[at]); }
inline float read_or(const Absent*, position_t, float otherwise) { return otherwise; }

struct Shape { unsigned long long threads, threads_per_filter; double eps; };

extern "C" __global__ void __launch_bounds__(256) pretune_fold_norm(
    const Shape shape, const Pack<T, WIDTH>* __restrict__ w, Pack<T, WIDTH>* __restrict__ folded_w, T* __restrict__ folded_bias,
    const BIAS* __restrict__ bias, const MEAN* __restrict__ mean, const VARIANCE* __restrict__ variance,
    const GAMMA* __restrict__ gamma, const BETA* __restrict__ beta
) {
    const position_t thread = (position_t)blockIdx.x * 256 + threadIdx.x, filter = thread / (position_t)shape.threads_per_filter;
    if (thread >= shape.threads) return;
    Pack<T, WIDTH> values;
    if (SCALES) values = w[thread];
    const float scale = SCALES ? read_or(gamma, filter, 1) * rsqrtf(read_or(variance, filter, 1) + (float)shape.eps) : 1;
    const float shift = (read_or(bias, filter, 0) - read_or(mean, filter, 0)) * scale + read_or(beta, filter, 0);
    if (thread == filter * (position_t)shape.threads_per_filter) narrow(folded_bias[filter], shift);
    if (!SCALES) return;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) narrow(values.at[i], widen(values.at[i]) * scale);
    folded_w[thread] = values;
}
