// Each layer has a run of blocks. A thread scales WIDTH neighbouring weights, and a filter's first writes its bias.

struct Absent {};
template <class V> float read_or(const V* vector, position_t at, float) { return widen(vector[at]); }
inline float read_or(const Absent*, position_t, float otherwise) { return otherwise; }

struct Shape { position_t first_block, end_block, threads, threads_per_filter; float eps; };

// With a WIDTH of 0 there is no norm, and the weights are left alone.
template <class T, int WIDTH, class Bias, class Mean, class Variance, class Gamma, class Beta>
__noinline__ void fold(
    const Shape shape, const void* w, const void* bias, const void* mean, const void* variance, const void* gamma,
    const void* beta, void* folded_w, void* folded_bias
) {
    const position_t thread = (blockIdx.x - shape.first_block) * 256 + threadIdx.x, filter = thread / shape.threads_per_filter;
    if (thread >= shape.threads) return;
    float scale = 1;
    if constexpr (WIDTH > 0) {
        Pack<T, WIDTH> values = ((const Pack<T, WIDTH>*)w)[thread];
        scale = read_or((const Gamma*)gamma, filter, 1) * rsqrtf(read_or((const Variance*)variance, filter, 1) + shape.eps);
#pragma unroll
        for (int i = 0; i < WIDTH; i++) narrow(values.at[i], widen(values.at[i]) * scale);
        ((Pack<T, WIDTH>*)folded_w)[thread] = values;
    }
    if (thread != filter * shape.threads_per_filter) return;
    const float centred = read_or((const Bias*)bias, filter, 0) - read_or((const Mean*)mean, filter, 0);
    narrow(((T*)folded_bias)[filter], centred * scale + read_or((const Beta*)beta, filter, 0));
}

#define OF(n) const Shape s_##n, void* a_##n, void* b_##n, void* c_##n, void* d_##n, void* e_##n, void* f_##n, void* g_##n, void* h_##n
#define FOLD(n, ...) if (blockIdx.x < s_##n.end_block) return fold<__VA_ARGS__>(s_##n, a_##n, b_##n, c_##n, d_##n, e_##n, f_##n, g_##n, h_##n);

extern "C" __global__ void __launch_bounds__(256) pretune_fold_norm(PARAMETERS) { LAYERS }
