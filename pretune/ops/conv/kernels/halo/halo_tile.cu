// What the two kernels for small filters of stride 1 share. A block keeps up to 64 channels and 64 filters of one group,
// and takes tiles of TILE_H by TILE_W output pixels in turn. The input under a tile, with its halo, is copied to shared
// memory once, a pixel to a line. Each tap's factor is that same copy, from another line on.

typedef ELEMENT T;

struct Shape { int batch, height, width, out_height, out_width; };

constexpr int SPAN_H = TILE_H + (TAPS_H - 1) * DILATION_H, SPAN_W = TILE_W + (TAPS_W - 1) * DILATION_W, TAPS = TAPS_H * TAPS_W;
constexpr int ALL_CHANNELS = GROUPS * GROUP_CHANNELS, ALL_FILTERS = GROUPS * GROUP_FILTERS;
constexpr int CHANNEL_SLICES = (GROUP_CHANNELS + 63) / 64, FILTER_SLICES = (GROUP_FILTERS + 63) / 64;
constexpr int SLICES = GROUPS * CHANNEL_SLICES * FILTER_SLICES;
constexpr int LINE = 8;  // in the 16 bytes that addresses count

// A block's share of the filters.
struct Slice {
    const int group = blockIdx.x % SLICES / (CHANNEL_SLICES * FILTER_SLICES);
    const int channel = blockIdx.x % CHANNEL_SLICES * 64, skipped = blockIdx.x / CHANNEL_SLICES % FILTER_SLICES * 64;  // within the group
    const int filter = group * GROUP_FILTERS + skipped;

    bool has_channel(int c) const { return GROUP_CHANNELS % 64 == 0 || channel + c < GROUP_CHANNELS; }
    bool has_filter(int f) const { return GROUP_FILTERS % 64 == 0 || skipped + f < GROUP_FILTERS; }
};

struct Tile {
    int n, p, q;  // its first output pixel

    Tile(const Shape& shape, int turn) {
        const unsigned across = (shape.out_width + TILE_W - 1) / TILE_W, down = (shape.out_height + TILE_H - 1) / TILE_H;
        unsigned index = blockIdx.x / SLICES + turn * (gridDim.x / SLICES);
        q = index % across * TILE_W, index /= across;
        p = index % down * TILE_H, n = index / down;
    }
};

// The tiles that this block takes.
inline int turns_of(const Shape& shape) {
    const unsigned tiles = shape.batch * ((shape.out_width + TILE_W - 1) / TILE_W) * ((shape.out_height + TILE_H - 1) / TILE_H);
    return (tiles - 1 - blockIdx.x / SLICES) / (gridDim.x / SLICES) + 1;
}

// The calling thread's eighth of a line, or zeros. `lines` begins at a multiple of 8 lines.
inline void copy_vector(u8* lines, unsigned line, const T* source, int offset, bool is_there) {
    const unsigned target = __cvta_generic_to_shared(lines) + line * 128 + (line ^ threadIdx.x) % 8 * 16;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(target), "l"(source + (is_there ? offset : 0)), "r"(is_there ? 16 : 0) : "memory");
}

// ROWS by COLUMNS pixels of an image, from (top, left) on, by COPIERS threads. What lies outside it becomes zeros.
template <int ROWS, int COLUMNS, int PIXEL, int COPIERS>
void copy_pixels(u8* lines, const T* image, int top, int left, unsigned height, unsigned width, bool has_vector) {
#pragma unroll
    for (int first = 0; first < ROWS * COLUMNS; first += COPIERS / 8) {
        const unsigned line = first + threadIdx.x % COPIERS / 8, h = top + line / COLUMNS, w = left + line % COLUMNS;
        if (first + COPIERS / 8 <= ROWS * COLUMNS || line < ROWS * COLUMNS)
            copy_vector(lines, line, image, (h * width + w) * PIXEL + threadIdx.x % 8 * 8, has_vector && h < height && w < width);
    }
}

template <int COPIERS> void copy_input(u8* lines, const T* x, const Shape& shape, const Slice& slice, const Tile& tile) {
    const T* const image = x + (long long)tile.n * (shape.height * shape.width * ALL_CHANNELS) + (slice.group * GROUP_CHANNELS + slice.channel);
    copy_pixels<SPAN_H, SPAN_W, ALL_CHANNELS, COPIERS>(
        lines, image, tile.p - PAD_H, tile.q - PAD_W, shape.height, shape.width, slice.has_channel(threadIdx.x % 8 * 8));
}
