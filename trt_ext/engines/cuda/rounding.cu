// Scales a matrix of fp16 or bf16 by its largest value, and rounds it to FP8 (e4m3).

struct Rounding {
    const uint4* x;  // [rows, chunks], with 8 values in a chunk
    uint2* out;      // the same
    float* scale;    // what gives the rounded values back
    int rows, chunks, is_bf16;
    float factor;    // the scale for a largest value of 1
};

// Without their signs, floats are in the order of their bits, with infinity and NaN on top.
__device__ unsigned larger_bits(unsigned pair) { return max(pair & 0x7fff, pair >> 16 & 0x7fff); }

// Raises the scale to what the finite rows need. Each warp takes a row at a time.
extern "C" __global__ void raise_scale(Rounding r) {
    const int warps = blockDim.x / 32;
    float largest = 0;
    for (int row = blockIdx.x * warps + threadIdx.x / 32; row < r.rows; row += gridDim.x * warps) {
        const uint4* chunks = r.x + (size_t)row * r.chunks;
        unsigned bits = 0;
#pragma unroll 4
        for (int index = threadIdx.x % 32; index < r.chunks; index += 32) {
            const uint4 c = chunks[index];
            bits = max(bits, max(max(larger_bits(c.x), larger_bits(c.y)), max(larger_bits(c.z), larger_bits(c.w))));
        }
        for (int distance = 16; distance; distance /= 2) bits = max(bits, __shfl_xor_sync(~0u, bits, distance));
        if (bits < (r.is_bf16 ? 0x7f80 : 0x7c00)) largest = fmaxf(largest, values_of(r.is_bf16, bits).x);
    }
    if (threadIdx.x % 32 == 0) atomicMax((unsigned*)r.scale, __float_as_uint(largest * r.factor));
}

__device__ unsigned in_fp8(const Rounding& r, unsigned pair, float factor) {
    unsigned short bytes = 0;
#if __CUDA_ARCH__ >= 890 && __CUDACC_VER_MAJOR__ >= 12  // With an older card or compiler, this kernel is not used.
    const float2 x = values_of(r.is_bf16, pair);
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(x.y * factor), "f"(x.x * factor));
#endif
    return bytes;
}

// Each thread takes one chunk.
extern "C" __global__ void round_to_fp8(Rounding r) {
    const size_t index = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= (size_t)r.rows * r.chunks) return;
    const uint4 c = r.x[index];
    const float f = 1 / *r.scale;
    r.out[index] = make_uint2(in_fp8(r, c.x, f) | in_fp8(r, c.y, f) << 16, in_fp8(r, c.z, f) | in_fp8(r, c.w, f) << 16);
}
