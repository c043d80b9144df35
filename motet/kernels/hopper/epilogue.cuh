// What both matmul kernels do with fp8 weights, and with the sums of four adjacent columns.

#include "common.cuh"

enum Activation { NONE, SILU, GELU, SWIGLU };

// The factor for `widen`. The offsets of the two formats' exponents differ by 120.
DEVICE u32 widening_scale(float scale) { return pack_bf16(scale * 0x1p120f, scale * 0x1p120f); }

// Turn bytes 1 and 3 from fp8 into a pair of bfloat16.
DEVICE u32 widen(u32 bytes, u32 scale) {
    return multiply_bf16((bytes & 0x80008000) | (bytes >> 4 & 0x07F007F0), scale);
}

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
DEVICE float4 unpacked(uint2 v) { return {low_of(v.x), high_of(v.x), low_of(v.y), high_of(v.y)}; }
DEVICE float silu(float y) { return y * fast_inverse(1 + fast_exp2(y * -1.44269504f)); }

DEVICE float activated(float y) {
    if (ACTIVATION == GELU) return y * (0.5f + 0.5f * erff(y * 0.70710678f));
    return ACTIVATION == SILU ? silu(y) : y;
}

// A gate lies next to its up projection, so SwiGLU gives only two results.
DEVICE float4 finished(float4 y, float scale, float4 bias, uint2 residual) {
    y = float4{y.x * scale, y.y * scale, y.z * scale, y.w * scale} + bias;
    if (ACTIVATION == SWIGLU) return {silu(y.x) * y.y, silu(y.z) * y.w};
    y = {activated(y.x), activated(y.y), activated(y.z), activated(y.w)};
    return RESIDUAL ? y + unpacked(residual) : y;
}

// The results of four sums, as they are stored.
struct alignas(ACTIVATION == SWIGLU ? 4 : FP32_OUT ? 16 : 8) Results {
    u32 words[ACTIVATION == SWIGLU ? 1 : FP32_OUT ? 4 : 2];

    DEVICE Results(float4 y) {
        if constexpr (FP32_OUT) *(float4*)words = y;
        else words[0] = pack_bf16(y.x, y.y);
        if constexpr (sizeof words == 8) words[sizeof words / 8] = pack_bf16(y.z, y.w);
    }
};
