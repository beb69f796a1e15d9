// The other sources are compiled behind this one. None includes a header, since torch brings NVRTC without them.

__device__ float widened(unsigned short half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

__device__ float2 unpacked(unsigned pair) { return make_float2(widened(pair & 0xffff), widened(pair >> 16)); }

__device__ unsigned packed(float low, float high) {
    unsigned pair;
    asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

// Each of `lanes` neighbours in a warp gets their sum. Its order is fixed, so a seed keeps its pixels.
__device__ float summed(float value, int lanes = 32) {
    for (int step = lanes / 2; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}

__device__ float2 summed(float2 sums, int lanes = 32) {
    return make_float2(summed(sums.x, lanes), summed(sums.y, lanes));
}
