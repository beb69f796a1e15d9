// Conversions between fp32 and pairs of 16-bit floats, for the other sources.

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

__device__ float2 values_of(bool is_bf16, unsigned pair) {
    return is_bf16 ? make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)) : unpacked(pair);
}

__device__ unsigned pair_of(bool is_bf16, float low, float high) {
    unsigned pair = 0;
#if __CUDA_ARCH__ >= 800  // Older cards have no bf16, and get no engine for it.
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#endif
    return is_bf16 ? pair : packed(low, high);
}
