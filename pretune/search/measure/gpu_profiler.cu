// The profiler's instruments. They share no code with any plan but the conversions of element types.

typedef unsigned long long u64;

#define EACH(i, count) for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += (u64)gridDim.x * blockDim.x)
#define TENSOR u64 size, u64 rows, u64 columns, u64 batch_stride, u64 row_stride
#define OFFSET(i) (size == columns ? (i) : (i) / columns / rows * batch_stride + (i) / columns % rows * row_stride + (i) % columns)

inline u64 mix(u64 x) {
    x = (x ^ x >> 31) * 0x9e3779b97f4a7c15ull;
    x = (x ^ x >> 29) * 0xd6e8feb86659fd93ull;
    return x ^ x >> 32;
}

inline double element(const void* data, u64 dtype, u64 offset) {
    switch (dtype) {
        case 0: return widen(((const f16*)data)[offset]);
        case 1: return widen(((const bf16*)data)[offset]);
        case 2: return ((const f32*)data)[offset];
        case 3: return ((const f64*)data)[offset];
        case 4: return widen(((const e4m3*)data)[offset]);
        case 5: return widen(((const e5m2*)data)[offset]);
        case 6: return ((const u8*)data)[offset];
        default: return ((const long long*)data)[offset];
    }
}

inline u64 now_ns() { u64 time; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time)); return time; }

template <class T> void put(void* data, u64 offset, const void* values, u64 pick) { ((T*)data)[offset] = ((const T*)values)[pick]; }

extern "C" __global__ void fill(void* data, const void* values, u64 count, u64 itemsize, TENSOR) {
    EACH(i, size) {
        const u64 offset = OFFSET(i), pick = (unsigned)mix(offset + 1) % (unsigned)count;
        if (itemsize == 1) put<u8>(data, offset, values, pick);
        else if (itemsize == 2) put<unsigned short>(data, offset, values, pick);
        else if (itemsize == 4) put<unsigned>(data, offset, values, pick);
        else put<u64>(data, offset, values, pick);
    }
}

extern "C" __global__ void digest(const Pack<u64, 2>* data, u64 count, u64* total) {
    u64 sum = 0;
    EACH(i, count) {
        const Pack<u64, 2> words = data[i];
        sum += mix(mix(words.at[0] + i) + words.at[1]);
    }
    for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
    if (threadIdx.x % 32 == 0) atomicAdd(total, sum);
}

extern "C" __global__ void gather(const void* data, u64 dtype, const u64* offsets, u64 count, double* values) {
    EACH(i, count) values[i] = element(data, dtype, offsets[i]);
}

// found[0] counts the suspects, and their offsets follow. `bounds` holds the absolute and the relative one.
extern "C" __global__ void suspects(const void* data, const void* other, u64 dtype, const double* bounds, u64* found, u64 most, TENSOR) {
    EACH(i, size) {
        const u64 offset = OFFSET(i);
        const double ours = element(data, dtype, offset), theirs = element(other, dtype, offset);
        if (ours - ours == 0 && fabs(ours - theirs) <= bounds[0] + bounds[1] * fabs(ours)) continue;
        if (*(volatile u64*)found >= most) return;
        const u64 place = atomicAdd(found, 1ull);
        if (place < most) found[1 + place] = offset;
    }
}

// Holds the stream until the host has queued all that is to be timed. A launch that waits for the device would
// deadlock behind it, hence the limit.
extern "C" __global__ void block(const volatile u64* released, u64 limit_ns) {
    const u64 start = now_ns();
    while (!*released && now_ns() - start < limit_ns) {}
}

// While another process has its turn on the GPU, this kernel stands still and the clock does not.
extern "C" __global__ void longest_pause(u64 duration_ns, u64* longest_ns) {
    const u64 start = now_ns();
    u64 longest = 0;
    for (u64 last = start; last - start < duration_ns;) {
        const u64 now = now_ns();
        longest = max(longest, now - last);
        last = now;
    }
    *longest_ns = longest;
}
