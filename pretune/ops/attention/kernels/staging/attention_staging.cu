// Around cuDNN's attention: its tables of lengths and offsets, the mask as an aligned bias, and padded row statistics.
typedef ELEMENT T;
typedef long long i64;
#if BOOLEAN
typedef u8 Given;
#else
typedef T Given;
#endif

struct Sizes {
    i64 batch, q_len, keys;
    i64 fold, sequences, heads, q_capacity;  // as cuDNN has them: a sequence is one of `fold` parts of an example's heads
    i64 table_pitch, stages_stats;           // no pitch, no tables
    i64 mask_shape[4], mask_strides[3];      // the staged mask's shape, and the given one's strides
    struct { i64 heads, batch_stride, head_stride; } tensors[7];
};

extern "C" __global__ void __launch_bounds__(256) pretune_attention_stage(
    const Given* __restrict__ mask, const float* __restrict__ stats, int* tables, Pack<T, 8>* bias, float* padded, const Sizes s
) {
    const unsigned thread = blockIdx.x * 256 + threadIdx.x;
    if (s.table_pitch && thread <= s.sequences) {
        const bool real = thread / s.fold < s.batch;
        const i64 example = real ? thread / s.fold : s.batch, part = real ? thread % s.fold : 0;
        tables[thread] = real ? s.q_len : 0;
        tables[s.table_pitch + thread] = real ? s.keys : 0;
#pragma unroll
        for (int t = 0; t < 7; t++)
            tables[(2 + t) * s.table_pitch + thread] =
                example * s.tensors[t].batch_stride + part * s.tensors[t].heads / s.fold * s.tensors[t].head_stride;
    }
    if (s.stages_stats && thread < s.sequences * s.heads * s.q_capacity) {
        const unsigned row = thread / (unsigned)s.q_capacity, token = thread % (unsigned)s.q_capacity;
        padded[thread] = row < s.batch * s.fold * s.heads && token < s.q_len ? stats[row * s.q_len + token] : 0;
    }
    const unsigned packs = s.mask_shape[3] / 8;
    if (thread < s.mask_shape[0] * s.mask_shape[1] * s.mask_shape[2] * packs) {
        const unsigned first = thread % packs * 8, row = thread / packs, token = row % (unsigned)s.mask_shape[2];
        const unsigned plane = row / (unsigned)s.mask_shape[2], sequence = plane / (unsigned)s.mask_shape[1];
        const unsigned example = sequence / (unsigned)s.fold;
        const i64 head = sequence % (unsigned)s.fold * s.heads + plane % (unsigned)s.mask_shape[1];
        const Given* line = mask + example * s.mask_strides[0] + head * s.mask_strides[1] + token * s.mask_strides[2];
        Pack<T, 8> values = {};
#pragma unroll
        for (int j = 0; j < 8; j++)
            if (example < s.batch && token < s.q_len && first + j < s.keys) {
#if BOOLEAN
                narrow(values.at[j], line[first + j] ? 0.0f : __uint_as_float(0xff800000));
#else
                values.at[j] = line[first + j];
#endif
            }
        bias[thread] = values;
    }
}

extern "C" __global__ void __launch_bounds__(256) pretune_attention_unstage(
    const Given*, float* __restrict__ stats, int*, Pack<T, 8>*, const float* __restrict__ padded, const Sizes s
) {
    const unsigned thread = blockIdx.x * 256 + threadIdx.x, row = thread / (unsigned)s.q_len;
    if (row < s.batch * s.fold * s.heads) stats[thread] = padded[row * s.q_capacity + thread % (unsigned)s.q_len];
}
