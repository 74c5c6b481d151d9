// Attention straight from its definition: a thread for each query, and in the keys' gradients for each key.
typedef ELEMENT T;
typedef long long i64;
typedef unsigned long long u64;

enum { Q, K, V, MASK, DY, Y, DQ, DK, DV };
struct Sizes { double scale, dropout; i64 batch, heads, key_heads, q_len, keys, causal, mask, training, strides[9][3]; };

#define KERNEL(name) extern "C" __global__ void __launch_bounds__(BLOCK) pretune_attention_##name( \
    const T* q, const T* k, const T* v, const void* mask, const T* dy, T* y, T* dq, T* dk, T* dv, REAL* stats, const u64* seed, const Sizes s)
#define AT(tensor, head, token) (b * s.strides[tensor][0] + (head) * s.strides[tensor][1] + (token) * s.strides[tensor][2])
#define HIDDEN ((REAL)__uint_as_float(0xff800000))
#define BIAS (s.mask == 0 ? REAL(0) : s.mask == 2 ? widen(((const T*)mask)[AT(MASK, h, i) + j]) : ((const u8*)mask)[AT(MASK, h, i) + j] ? REAL(0) : HIDDEN)
#define KEPT (s.dropout > 0 ? kept(*seed, row * s.keys + j, s.dropout) : REAL(1))
#define QUERY_THREAD \
    const i64 row = (i64)blockIdx.x * BLOCK + threadIdx.x, i = row % s.q_len, h = row / s.q_len % s.heads, b = row / s.q_len / s.heads; \
    const i64 g = h / (s.heads / s.key_heads), end = s.causal && i < s.keys ? i + 1 : s.keys; \
    if (b >= s.batch) return;

inline u64 mix(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

inline REAL kept(u64 seed, u64 pair, REAL dropout) {
    return (mix(mix(seed) + pair * 0x9e3779b97f4a7c15ull) >> 40) * REAL(1.0 / (1 << 24)) < dropout ? 0 : 1 / (1 - dropout);
}

template <int N> struct Row {
    REAL at[N] = {};
    REAL dot(const T* other) const { REAL sum = 0; for (int d = 0; d < N; d++) sum += at[d] * widen(other[d]); return sum; }
    void add(REAL factor, const T* other) { for (int d = 0; d < N; d++) at[d] += factor * widen(other[d]); }
    void times(REAL factor) { for (int d = 0; d < N; d++) at[d] *= factor; }
    void store(T* target) const { for (int d = 0; d < N; d++) narrow(target[d], at[d]); }
};

KERNEL(y) {
    QUERY_THREAD
    Row<SIZE> query;
    Row<VALUE_SIZE> sum;
    query.add(1, q + AT(Q, h, i));
    REAL highest = HIDDEN, total = 0;
    for (i64 j = 0; j < end; j++) {
        const REAL score = query.dot(k + AT(K, g, j)) * (REAL)s.scale + BIAS;
        if (score == HIDDEN) continue;
        if (score > highest) {
            const REAL fading = exp(highest - score);
            sum.times(fading), total *= fading, highest = score;
        }
        const REAL weight = exp(score - highest);
        total += weight;
        sum.add(weight * KEPT, v + AT(V, g, j));
    }
    if (total != 0) sum.times(1 / total);
    sum.store(y + AT(Y, h, i));
    if (s.training) stats[row] = total != 0 ? highest + log(total) : 0;
}

KERNEL(dq) {
    QUERY_THREAD
    Row<SIZE> query, sum;
    Row<VALUE_SIZE> given;
    query.add(1, q + AT(Q, h, i));
    given.add(1, dy + AT(DY, h, i));
    const REAL mean = given.dot(y + AT(Y, h, i));
    for (i64 j = 0; j < end; j++) {
        const REAL score = query.dot(k + AT(K, g, j)) * (REAL)s.scale + BIAS;
        if (score != HIDDEN) sum.add(exp(score - stats[row]) * (given.dot(v + AT(V, g, j)) * KEPT - mean), k + AT(K, g, j));
    }
    sum.times(s.scale);
    sum.store(dq + AT(DQ, h, i));
}

KERNEL(dkv) {
    const i64 thread = (i64)blockIdx.x * BLOCK + threadIdx.x, j = thread % s.keys, g = thread / s.keys % s.key_heads;
    const i64 b = thread / s.keys / s.key_heads, group = s.heads / s.key_heads;
    if (b >= s.batch) return;
    Row<SIZE> key, of_key;
    Row<VALUE_SIZE> value, of_value;
    key.add(1, k + AT(K, g, j));
    value.add(1, v + AT(V, g, j));
    for (i64 h = g * group; h < (g + 1) * group; h++)
        for (i64 i = s.q_len - 1; i >= (s.causal ? j : 0); i--) {  // downwards, so that a warp reads one row at a time
            const i64 row = (b * s.heads + h) * s.q_len + i;
            const REAL score = key.dot(q + AT(Q, h, i)) * (REAL)s.scale + BIAS;
            if (score == HIDDEN) continue;
            const T *given = dy + AT(DY, h, i), *result = y + AT(Y, h, i);
            const REAL weight = exp(score - stats[row]), factor = KEPT;
            REAL mean = 0;
            for (int d = 0; d < VALUE_SIZE; d++) mean += widen(given[d]) * widen(result[d]);
            of_value.add(weight * factor, given);
            of_key.add(weight * (value.dot(given) * factor - mean), q + AT(Q, h, i));
        }
    of_key.times(s.scale);
    of_key.store(dk + AT(DK, g, j));
    of_value.store(dv + AT(DV, g, j));
}
