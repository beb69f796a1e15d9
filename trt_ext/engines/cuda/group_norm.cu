// Group norm of a channels-last fp16 map, with what is added before it and the SiLU after it.

struct Norm {
    const void* x;                  // [batch, pixels, channels]
    void* out;                      // the same
    const unsigned short* row;      // [batch, channels], added to x; or null
    const unsigned short* first;    // [channels], added to x after scaling; or null
    const unsigned short* second;   // likewise
    const unsigned short* gain;     // [channels]
    const unsigned short* bias;     // [channels]
    float2* partial;                // [batch, groups, blocks]: the sums of values and of squares
    int pixels, channels, groups, silu;
    float epsilon, scale;           // `scale` multiplies `first`, `second` and the result
};

// One pair of channels, in this block's row of the batch.
struct Pair {
    float2 offset, factor, shift;

    __device__ void load(const Norm& n, int channel) {
        auto at = [](const unsigned short* values, int index) {
            return values ? unpacked(*(const unsigned*)(values + index)) : make_float2(0, 0);
        };
        float2 row = at(n.row, blockIdx.y * n.channels + channel), a = at(n.first, channel), b = at(n.second, channel);
        offset = make_float2(row.x + n.scale * (a.x + b.x), row.y + n.scale * (a.y + b.y));
        factor = at(n.gain, channel), shift = at(n.bias, channel);
    }

    __device__ void add_to(float2& sums, unsigned pair) const {
        float2 x = unpacked(pair);
        x.x += offset.x, x.y += offset.y;
        sums.x += x.x + x.y, sums.y += x.x * x.x + x.y * x.y;
    }

    // `sums` are those of the whole group.
    __device__ void settle(const Norm& n, float2 sums) {
        float count = (float)n.pixels * (n.channels / n.groups), mean = sums.x / count;
        float variance = sums.y / count - mean * mean;
        float spread = rsqrtf((variance < 0 ? 0 : variance) + n.epsilon);  // unlike fmaxf, this keeps a NaN
        factor.x *= spread, factor.y *= spread;
        shift.x += factor.x * (offset.x - mean), shift.y += factor.y * (offset.y - mean);
    }

    __device__ unsigned normalised(const Norm& n, unsigned pair) const {
        float2 x = unpacked(pair);
        float a = x.x * factor.x + shift.x, b = x.y * factor.y + shift.y;
        if (n.silu) a = __fdividef(a, 1 + __expf(-a)), b = __fdividef(b, 1 + __expf(-b));
        return packed(a * n.scale, b * n.scale);
    }
};

__device__ void add(float2& sums, float2 more) { sums.x += more.x, sums.y += more.y; }

// Each of `lanes` neighbours in a warp gets their sum. Its order is fixed, so a seed keeps its pixels.
__device__ float2 summed(float2 sums, int lanes = 32) {
    for (int step = lanes / 2; step; step /= 2)
        add(sums, make_float2(__shfl_xor_sync(~0u, sums.x, step), __shfl_xor_sync(~0u, sums.y, step)));
    return sums;
}

// For small maps, where a launch costs more than the work: a block of 1,024 threads for each group and row.
extern "C" __global__ void __launch_bounds__(1024) by_groups(Norm n) {
    __shared__ float2 of_warps[32];
    int width = n.channels / n.groups / 2, stride = n.channels / 2, at_once = 1024 / width;
    int column = blockIdx.x * width + threadIdx.x % width;
    int start = threadIdx.x / width < at_once ? threadIdx.x / width : n.pixels;
    size_t origin = (size_t)blockIdx.y * n.pixels * stride + column;
    const unsigned* __restrict__ x = (const unsigned*)n.x + origin;
    unsigned* __restrict__ out = (unsigned*)n.out + origin;
    Pair pair;
    pair.load(n, 2 * column);
    float2 sums = {};
#pragma unroll 8
    for (int pixel = start; pixel < n.pixels; pixel += at_once) pair.add_to(sums, __ldg(x + (size_t)pixel * stride));
    sums = summed(sums);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sums;
    __syncthreads();
    pair.settle(n, summed(of_warps[threadIdx.x % 32]));
#pragma unroll 8
    for (int pixel = start; pixel < n.pixels; pixel += at_once)
        out[(size_t)pixel * stride] = pair.normalised(n, __ldg(x + (size_t)pixel * stride));
}

// For large maps: two launches, with 512 threads a block. A thread has eight channels of every so many pixels.
struct Strip {
    int stride, at_once, column, start, step;
    size_t origin;
    Pair pairs[4];

    __device__ Strip(const Norm& n) {
        stride = n.channels / 8, at_once = 512 / stride, column = threadIdx.x % stride, step = gridDim.x * at_once;
        start = threadIdx.x / stride < at_once ? blockIdx.x * at_once + threadIdx.x / stride : n.pixels;
        origin = (size_t)blockIdx.y * n.pixels * stride + column;
#pragma unroll
        for (int i = 0; i < 4; i++) pairs[i].load(n, 8 * column + 2 * i);
    }
};

// Sixteen threads sum each group's `count` terms, and each of them gets the result.
template <class Term> __device__ float2 by_sixteen(const Norm& n, int count, Term term) {
    float2 sums = {};
    if (threadIdx.x / 16 < n.groups)
#pragma unroll 8
        for (int index = threadIdx.x % 16; index < count; index += 16) add(sums, term(threadIdx.x / 16, index));
    return summed(sums, 16);
}

extern "C" __global__ void __launch_bounds__(512, 2) sum_strips(Norm n) {
    __shared__ float2 of_pairs[512 * 4];
    Strip s(n);
    float2 sums[4] = {};
#pragma unroll 4
    for (int pixel = s.start; pixel < n.pixels; pixel += s.step) {
        uint4 x = __ldg((const uint4*)n.x + s.origin + (size_t)pixel * s.stride);
        s.pairs[0].add_to(sums[0], x.x), s.pairs[1].add_to(sums[1], x.y);
        s.pairs[2].add_to(sums[2], x.z), s.pairs[3].add_to(sums[3], x.w);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) of_pairs[4 * threadIdx.x + i] = sums[i];
    __syncthreads();
    int width = n.channels / n.groups / 2;
    float2 total = by_sixteen(n, s.at_once * width, [&](int group, int index) {
        return of_pairs[index / width * (n.channels / 2) + group * width + index % width];
    });
    if (threadIdx.x % 16 == 0 && threadIdx.x / 16 < n.groups)
        n.partial[(blockIdx.y * n.groups + threadIdx.x / 16) * gridDim.x + blockIdx.x] = total;
}

extern "C" __global__ void __launch_bounds__(512, 2) normalise_strips(Norm n) {
    __shared__ float2 of_groups[32];
    Strip s(n);
    float2 total = by_sixteen(n, gridDim.x, [&](int group, int block) {
        return n.partial[(blockIdx.y * n.groups + group) * gridDim.x + block];
    });
    if (threadIdx.x % 16 == 0) of_groups[threadIdx.x / 16] = total;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; i++) s.pairs[i].settle(n, of_groups[(8 * s.column + 2 * i) / (n.channels / n.groups)]);
#pragma unroll 4
    for (int pixel = s.start; pixel < n.pixels; pixel += s.step) {
        size_t at = s.origin + (size_t)pixel * s.stride;
        uint4 x = __ldg((const uint4*)n.x + at);
        ((uint4*)n.out)[at] = make_uint4(s.pairs[0].normalised(n, x.x), s.pairs[1].normalised(n, x.y),
                                         s.pairs[2].normalised(n, x.z), s.pairs[3].normalised(n, x.w));
    }
}
