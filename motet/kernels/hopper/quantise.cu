// Rounds each row of x to fp8, in the order in which `fp8.py` stores the weights. A row's scale
// includes its RMS norm, unless eps is negative.

#include "common.cuh"

DEVICE float power_of_two_above(float x) {
    return __uint_as_float((__float_as_uint(x) + 0x7FFFFF) & 0x7F800000);
}

// A block has one row, and a thread has 16 of its values.
KERNEL(
    1024, 1
) quantise(const bf16* x, int x_stride, int depth, float eps, u8* out, float* scales) {
    constexpr float LARGEST = 448;
    const int row = blockIdx.x, start = 16 * threadIdx.x, lane = threadIdx.x % 32;
    release_next();
    await_inputs();
    uint4 halves[2] = {};
    for (int h = 0; h < 2 && start < depth; ++h)
        halves[h] = *(const uint4*)(x + row * x_stride + start + 8 * h);
    const u32* pairs = (const u32*)halves;

    float peak = 1e-30f, squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const float low = low_of(pairs[i]), high = high_of(pairs[i]);
        peak = fmaxf(peak, fmaxf(fabsf(low), fabsf(high))), squares += low * low + high * high;
    }
    const auto combine_lanes = [&] {
#pragma unroll
        for (int lanes = 16; lanes; lanes /= 2) {
            peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, lanes));
            squares += __shfl_xor_sync(ALL_LANES, squares, lanes);
        }
    };
    float2* of_warps = (float2*)shared_memory();
    combine_lanes();
    if (lane == 0) of_warps[threadIdx.x / 32] = {peak, squares};
    sync_threads(0, blockDim.x);
    const float2 found = lane < blockDim.x / 32 ? of_warps[lane] : float2{};
    peak = found.x, squares = found.y;
    combine_lanes();

    const float scale = power_of_two_above(peak * (1 / LARGEST)), factor = fast_inverse(scale);
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const u32 early = pairs[i], late = pairs[4 + i];
        words[i] = pack_fp8(low_of(early) * factor, low_of(late) * factor) |
                   pack_fp8(high_of(early) * factor, high_of(late) * factor) << 16;
    }
    if (start < depth)
        *(uint4*)(out + row * depth + start) = {words[0], words[1], words[2], words[3]};
    if (start == 0) scales[row] = scale * (eps < 0 ? 1 : fast_rsqrt(squares / depth + eps));
}
