// Hopper's warpgroup product. Its factors lie in shared memory in lines of 128 bytes, in which the place of each 16 bytes
// is XORed with the line's number modulo 8. That number is the address's, so a factor may start at any line.

// A descriptor's addresses count 16 bytes.
inline unsigned address_of(const void* shared) { return (unsigned)__cvta_generic_to_shared(shared) % (1 << 18) / 16; }

// A factor's lines come in eights, and a transposed one's columns in panels of one line.
inline unsigned long long descriptor(unsigned address, unsigned between_eights = 64, unsigned between_panels = 1) {
    return ((unsigned long long)between_eights << 32 | 1ull << 62) | (address + (between_panels << 16));
}

inline void multiply(float (&sums)[SUMS], unsigned long long rows, unsigned long long columns, bool adds) {
    asm volatile(WGMMA : ACCUMULATORS : "l"(rows), "l"(columns), "r"((unsigned)adds) : "memory");
}

// Keeps the compiler from moving the sums' other uses past this point, since the tensor cores write them unseen.
inline void pin(float (&sums)[SUMS]) {
#pragma unroll
    for (int i = 0; i < SUMS; i++) asm volatile("" : "+f"(sums[i]) :: "memory");
}

inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING groups of this thread's copies are under way, and shows the others to the tensor cores.
template <int PENDING> void await_copies() {
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

inline void begin_products(float (&sums)[SUMS]) {
    pin(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

inline void await_products(float (&sums)[SUMS]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(sums);
}
