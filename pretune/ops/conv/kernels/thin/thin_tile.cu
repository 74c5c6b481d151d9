// What the two kernels for thin convolutions share. A block keeps CHANNELS channels and FILTERS filters of one group,
// and takes tiles of TILE_H by TILE_W output pixels in turn. The input under a tile lies in shared memory as it does in
// x, so element e of pixel (p, q)'s patch is at element_at(e) + pixel_at(p, q). The tensor cores' operands are gathered
// from there, and no channel is padded.

typedef ELEMENT T;
typedef Pack<unsigned, 2> Columns;  // mma's second operand: 8 columns
typedef Pack<unsigned, 4> Rows;     // its first: 16 rows

struct Shape { int batch, depth, height, width, out_depth, out_height, out_width; };

constexpr int PER_WORD = 4 / sizeof(T), STEP = 8 * PER_WORD;  // one mma adds STEP terms
constexpr int RUN = LAST ? CHANNELS : 1, ALL_CHANNELS = GROUPS * GROUP_CHANNELS, ALL_FILTERS = GROUPS * GROUP_FILTERS;
constexpr int TAPS = TAPS_D * TAPS_H * TAPS_W, ELEMENTS = CHANNELS * TAPS;
constexpr int CHANNEL_SLICES = GROUP_CHANNELS / CHANNELS, FILTER_SLICES = (GROUP_FILTERS + FILTERS - 1) / FILTERS;
constexpr int SLICES = GROUPS * CHANNEL_SLICES * FILTER_SLICES;

// Bits, in a register of their own.
inline unsigned bits_at(const T* at) { return sizeof(T) == 2 ? *(const unsigned short*)at : *(const unsigned*)at; }

inline unsigned rounded(unsigned word) {
    if (sizeof(T) == 4) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
    return word;
}

inline void put(T* at, unsigned bits) {
    if (sizeof(T) == 2) *(unsigned short*)at = bits;
    else *(unsigned*)at = rounded(bits);
}

// Which of a word's elements to take. The others become zero: an added zero in the other factor is not enough, since
// it would turn an infinity into NaN.
inline unsigned taking(bool first, bool second) { return sizeof(T) == 4 ? (first ? ~0u : 0) : second ? 0x5410 : first ? 0x3210 : 0x3232; }

inline unsigned word_of(const T* first, const T* second, unsigned taken) {
    return sizeof(T) == 2 ? __byte_perm(bits_at(first), bits_at(second), taken) : bits_at(first) & taken;
}

inline void mma(float (&sums)[4], const Rows a, const Columns b) {
    asm("mma.sync.aligned." MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[0]), "r"(b.at[1]));
}

inline int pixel_at(unsigned p, unsigned q) { return p * STRIDE_H * PITCH + q * STRIDE_W * RUN; }

// Elements are counted as a filter's lie. Those that pad the last mma point at the last one.
inline int element_at(unsigned e) {
    e = min(e, ELEMENTS - 1u);
    const unsigned across = e / RUN % TAPS_W, down = e / RUN / TAPS_W % TAPS_H, plane = e / RUN / TAPS_W / TAPS_H;
    return (plane * SPAN_H + down * DILATION_H) * PITCH + across * DILATION_W * RUN + e % RUN;
}

// A block's share of the filters.
struct Slice {
    const unsigned group = blockIdx.x % SLICES / (CHANNEL_SLICES * FILTER_SLICES);
    const unsigned channel = blockIdx.x % CHANNEL_SLICES * CHANNELS;  // within the group
    const unsigned filter = group * GROUP_FILTERS + blockIdx.x / CHANNEL_SLICES % FILTER_SLICES * FILTERS;

    bool has(unsigned f) const { return GROUP_FILTERS % FILTERS == 0 || filter + f < (group + 1) * GROUP_FILTERS; }

    unsigned weight_at(unsigned f, unsigned e) const {
        const unsigned element = LAST ? e / RUN * GROUP_CHANNELS + channel + e % RUN : channel * TAPS + e;
        return (filter + f) * GROUP_CHANNELS * TAPS + element;
    }
};

struct Tile {
    int n, z, p, q;  // its first output pixel

    Tile(const Shape& shape, unsigned index) {
        const unsigned across = (shape.out_width + TILE_W - 1) / TILE_W, down = (shape.out_height + TILE_H - 1) / TILE_H;
        q = index % across * TILE_W, index /= across;
        p = index % down * TILE_H, index /= down;
        z = index % shape.out_depth, n = index / shape.out_depth;
    }

    bool has(const Shape& shape, int down, int across) const {
        return down < shape.out_height - p && across < shape.out_width - q;
    }

    // In y: where the tile begins, and how far from there one of its elements is.
    long long start(const Shape& shape, const Slice& slice) const {
        const int pixels = shape.out_depth * shape.out_height * shape.out_width;
        return (long long)n * ALL_FILTERS * pixels + offset(shape, slice.filter, z * shape.out_height + p, q);
    }

    static int offset(const Shape& shape, int f, int down, int across) {
        const int pixel = down * shape.out_width + across;
        return LAST ? pixel * ALL_FILTERS + f : f * (shape.out_depth * shape.out_height * shape.out_width) + pixel;
    }
};

// The input under a tile, held in registers while the tile before it is worked on. LANES threads share a row.
struct Input {
    static constexpr int DOWN = THREADS / LANES, PASSES = (ROWS + DOWN - 1) / DOWN, CHUNKS = (ROW + LANES - 1) / LANES;
    unsigned held[PASSES][CHUNKS];

    void fetch(const T* __restrict__ x, const Shape& shape, const Slice& slice, const Tile& tile) {
        constexpr int PIXEL = LAST ? ALL_CHANNELS : 1;
        const int pixels = shape.depth * shape.height * shape.width, left = tile.q * STRIDE_W - PAD_W;
        const int channel = slice.group * GROUP_CHANNELS + slice.channel;
        x += (long long)tile.n * ALL_CHANNELS * pixels + (channel * (LAST ? 1 : pixels) + left * PIXEL);
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const unsigned row = pass * DOWN + threadIdx.x / LANES, plane = row / SPAN_H;
            const unsigned h = tile.p * STRIDE_H - PAD_H + row % SPAN_H;
            const unsigned d = tile.z * STRIDE_D - PAD_D + plane % TAPS_D * DILATION_D;
            const bool is_there = row < ROWS && h < shape.height && d < shape.depth;
            const T* const line = x + ((plane / TAPS_D * shape.depth + d) * shape.height + h) * shape.width * PIXEL;
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk++) {
                const unsigned lane = threadIdx.x % LANES, column = chunk * LANES + lane;
                const T* const at = RUN == PIXEL ? line + lane + chunk * LANES : line + (column / RUN * PIXEL + column % RUN);
                held[pass][chunk] = is_there && column < ROW && left + column / RUN < shape.width ? bits_at(at) : 0;
            }
        }
    }

    void store(T* staged) const {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const unsigned row = pass * DOWN + threadIdx.x / LANES;
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk++)
                if (row < ROWS) put(staged + row * PITCH + threadIdx.x % LANES + chunk * LANES, held[pass][chunk]);
        }
    }
};

// The caller has fetched the first tile. Each later one is fetched while the one before it is worked on.
template <class Fetch, class Store, class Work>
void for_each_tile(const Shape& shape, Fetch fetch, Store store, Work work) {
    const unsigned per_slice = (shape.out_width + TILE_W - 1) / TILE_W * ((shape.out_height + TILE_H - 1) / TILE_H);
    const unsigned tiles = shape.batch * shape.out_depth * per_slice;
    unsigned index = blockIdx.x / SLICES;
    Tile next(shape, index);
#pragma unroll 1
    while (true) {
        store();
        __syncthreads();
        const Tile tile = next;
        index += gridDim.x / SLICES;
        if (index < tiles) fetch(next = Tile(shape, index));
        work(tile);
        if (index >= tiles) return;
        __syncthreads();
    }
}
