// out = residual + activation(rms(x) @ weight.T + bias), for up to 8 rows.
//
// A block has COLUMNS columns, and each of its warps has a part of the depth. The weights are
// loaded into registers while earlier kernels run. Once x arrives, only the multiplying is left.
//
// A lane loads 16 adjacent bytes of one column's weights, and they go to the tensor core as they
// lie. That puts half of them in row c of the first factor, and half in row c + 8. The second
// factor has the matching halves of x's row r in its rows 2 r and 2 r + 1. So the result is the sum
// of the product's cells (c, 2 r) and (c + 8, 2 r + 1).

#include "epilogue.cuh"

constexpr int BANDS = COLUMNS / 8, THREADS = 32 * WARPS;
constexpr int PRODUCTS_IN_LOAD = FP8_WEIGHTS ? 2 : 1, SPAN = 32 * PRODUCTS_IN_LOAD;
constexpr int LOADS = DEPTH / WARPS / SPAN;  // A warp's load covers SPAN weights of 8 columns.
// The second factor has room for 4 rows of x. More take a second pass. With fewer, its places take
// turns over the depth, so that no lane loads what another one has.
constexpr int PASSES = (ROWS + 3) / 4, TURNS = ROWS < 4 ? 4 / ROWS : 1;

using Weights = uint4[BANDS][LOADS][PRODUCTS_IN_LOAD];

struct alignas(16) Partial {
    float sums[COLUMNS], squares;
};

// Spread the blocks' loads over time, and let the next kernel's loads follow them. If all weights
// were requested at once, they would delay the input of the kernel that is running.
DEVICE void take_turn(int cycles_for_256_blocks, int lead) {
    const int due = blockIdx.x * cycles_for_256_blocks / 256;
    const u32 began = cycle();
    while (int(cycle() - began) < due - lead) doze(20);
    release_next();
    while (int(cycle() - began) < due) doze(20);
}

// `scales` is [DEPTH / 128, columns].
DEVICE void load_weights(
    Weights& held, const u8* weight, const float* scales, int column, int start
) {
#pragma unroll
    for (int band = 0; band < BANDS; ++band, column += 8) {
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            const int k = start + SPAN * i;
#if FP8_WEIGHTS
            const uint4 v = load_once(weight + column * DEPTH + k);
            const u32 s = widening_scale(scales[k / 128 * gridDim.x * COLUMNS + column]);
            held[band][i][0] = {
                widen(v.x << 8, s), widen(v.x, s), widen(v.y << 8, s), widen(v.y, s)
            };
            held[band][i][1] = {
                widen(v.z << 8, s), widen(v.z, s), widen(v.w << 8, s), widen(v.w, s)
            };
#else
            held[band][i][0] = load_once(weight + 2 * u64(column * DEPTH + k));
#endif
        }
    }
#if FP8_WEIGHTS
#pragma unroll
    for (u32& pair : (u32(&)[sizeof held / 4]) held) keep_in_register(pair);
#endif
}

// Multiply by up to 4 rows of x, and leave this warp's sums for them in `partials`.
DEVICE void multiply_rows(
    const Weights& held, const uint4 (&inputs)[LOADS / TURNS], Partial* partials
) {
    const int lane = threadIdx.x % 32, own_turn = lane / 8 % TURNS, half = lane / 4 % 2;
    float sums[BANDS][4] = {}, squares = 0;
#pragma unroll
    for (int i = 0; i < LOADS / TURNS; ++i) {
        const uint4 v = inputs[i];
#pragma unroll
        for (int p = 0; p < PRODUCTS_IN_LOAD; ++p) {
            const u32 own[2] = {
                FP8_WEIGHTS ? (p ? v.z : v.x) : (half ? v.y : v.x),
                FP8_WEIGHTS ? (p ? v.w : v.y) : (half ? v.w : v.z)
            };
#pragma unroll
            for (int turn = 0; turn < TURNS; ++turn) {
                const u32 b[2] = {turn == own_turn ? own[0] : 0, turn == own_turn ? own[1] : 0};
#pragma unroll
                for (int band = 0; band < BANDS; ++band)
                    multiply_in_warp(sums[band], held[band][TURNS * i + turn][p], b);
            }
            for (u32 pair : own)
                squares += low_of(pair) * low_of(pair), squares += high_of(pair) * high_of(pair);
        }
    }
    if (NORM) partials[lane / 8 / TURNS].squares = sum_of_lanes<8 * TURNS>(squares);
#pragma unroll
    for (int band = 0; band < BANDS; ++band)
        partials[lane % 4 / TURNS].sums[8 * band + lane / 4] =
            sum_of_lanes<TURNS>(sums[band][0] + sums[band][3]);
}

KERNEL(THREADS, 1) matvec(
    const bf16* x, int x_stride, int rows, const u8* weight, const float* weight_scales,
    const bf16* bias, float eps, const bf16* residual, int residual_stride, Results* out,
    int cycles_for_256_blocks, int lead, const u8* following, int share, int ahead
) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first = blockIdx.x * COLUMNS;
    const int start = warp * (DEPTH / WARPS) + lane % 4 * (SPAN / 4);
    take_turn(cycles_for_256_blocks, lead);
    Weights held;
    load_weights(held, weight, weight_scales, first + lane / 4, start);
    if (ahead && threadIdx.x == 0) prefetch_bytes(following + blockIdx.x * share, ahead);

    // A thread that finishes has four adjacent columns of one row.
    const int row = threadIdx.x / (COLUMNS / 4), own = threadIdx.x % (COLUMNS / 4) * 4;
    const float4 biases = unpacked(bias ? *(const uint2*)(bias + first + own) : uint2{});
    const bf16* own_x[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
        const int k = start + lane / 8 % TURNS * SPAN + FP8_WEIGHTS * lane / 4 % 2 * 8;
        own_x[pass] = pinned(x + min(4 * pass + lane / 8 / TURNS, rows - 1) * x_stride + k);
    }
    if (RESIDUAL) residual = pinned(residual + min(row, rows - 1) * residual_stride + first + own);
    out = pinned(out + (row * gridDim.x * COLUMNS + first + own) / 4);
    await_inputs();

    uint4 inputs[PASSES][LOADS / TURNS];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass)
#pragma unroll
        for (int i = 0; i < LOADS / TURNS; ++i)
            inputs[pass][i] = *(const uint4*)(own_x[pass] + SPAN * TURNS * i);
    const uint2 addend = RESIDUAL && row < rows ? *(const uint2*)residual : uint2{};
    issue_loads();

    auto& partials = *(Partial(*)[WARPS][ROWS])shared_memory();
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass)
        multiply_rows(held, inputs[pass], &partials[warp][4 * pass]);
    sync_threads(0, THREADS);
    if (row >= rows) return;

    float4 y = {};
    float squares = 0;
#pragma unroll
    for (int part = 0; part < WARPS; ++part) {
        y = y + *(const float4*)&partials[part][row].sums[own];
        if (NORM) squares += partials[part][row].squares;
    }
    *out = finished(y, NORM ? fast_rsqrt(squares * (1.0f / DEPTH) + eps) : 1, biases, addend);
}
