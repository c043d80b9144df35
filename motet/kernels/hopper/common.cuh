// Plain C++ that several kernels use.

#include "hopper.cuh"

constexpr int GROUP_THREADS = 128;  // A warp group: the four warps that share one matmul.
constexpr u32 ALL_LANES = ~0u;

DEVICE float low_of(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_of(u32 pair) { return __uint_as_float(pair & 0xFFFF0000); }

// Return the same number, in a form that tells the compiler that all lanes agree on it.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// A place in a ring of buffers. The parity counts the laps, as a barrier counts its phases.
struct RingPlace {
    int index = 0, parity = 0;

    DEVICE void advance(int size) {
        if (++index == size) index = 0, parity ^= 1;
    }
};

// Add up a value over each run of COUNT lanes.
template <int COUNT>
DEVICE float sum_of_lanes(float value) {
#pragma unroll
    for (int step = 1; step < COUNT; step *= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}
