// Copies many runs of bytes in one launch: tensors into a send buffer, or a received buffer into
// tensors. Every target is 16-byte aligned. A source may start anywhere, since it can be a slice.

constexpr int THREADS = 256;
constexpr int LOADS = 4;                // in flight in each thread
constexpr int TILE = THREADS * LOADS;   // 16-byte words that one block copies

template <int RUNS> struct Table {
    long long count;
    unsigned char* buffer;
    long long into_buffer;
    unsigned char* tensor[RUNS];
    long long offset[RUNS], bytes[RUNS];
    long long end_block[RUNS];  // a run's blocks follow those of the run before
};

// The 16 bytes that start `skew` bytes into `low` and go on in `high`.
__device__ inline uint4 straddle(uint4 low, uint4 high, int skew) {
    unsigned a = low.x, b = low.y, c = low.z, d = low.w, e = high.x, f = high.y;
    if (skew & 8) a = c, b = d, c = e, d = f, e = high.z, f = high.w;
    if (skew & 4) a = b, b = c, c = d, d = e, e = f;
    const int bits = (skew & 3) * 8;
    return make_uint4(__funnelshift_r(a, b, bits), __funnelshift_r(b, c, bits),
                      __funnelshift_r(c, d, bits), __funnelshift_r(d, e, bits));
}

template <int RUNS> __device__ __forceinline__ void copy_runs(const Table<RUNS>& table) {
    int index = 0;
    for (int last = (int)table.count - 1; index < last;) {
        const int middle = (index + last) / 2;
        if (blockIdx.x < table.end_block[middle]) last = middle;
        else index = middle + 1;
    }
    unsigned char* packed = table.buffer + table.offset[index];
    const unsigned char* source = table.into_buffer ? table.tensor[index] : packed;
    unsigned char* target = table.into_buffer ? packed : table.tensor[index];
    const long long bytes = table.bytes[index];
    const long long tile = blockIdx.x - (index ? table.end_block[index - 1] : 0);

    // Aligned loads of a skewed source also touch its first and last word's other bytes. An
    // aligned word never crosses a page, so the loads are safe, and those bytes are dropped.
    const int skew = (int)((unsigned long long)source & 15);
    const uint4* from = reinterpret_cast<const uint4*>(source - skew);
    uint4* to = reinterpret_cast<uint4*>(target);
    const long long words = bytes / 16, first = tile * TILE + threadIdx.x;

    uint4 low[LOADS], high[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
        const long long word = first + i * THREADS;
        if (word < words) {
            low[i] = from[word];
            if (skew) high[i] = from[word + 1];
        }
    }
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
        const long long word = first + i * THREADS;
        if (word < words) to[word] = skew ? straddle(low[i], high[i], skew) : low[i];
    }

    const long long last = words * 16 + threadIdx.x;
    if (tile == 0 && last < bytes) target[last] = source[last];
}

#define COPY(RUNS)                                                 \
    extern "C" __global__ void __launch_bounds__(THREADS)          \
        copy_##RUNS(const __grid_constant__ Table<RUNS> table) {   \
        copy_runs(table);                                          \
    }
COPY(4)
COPY(120)
