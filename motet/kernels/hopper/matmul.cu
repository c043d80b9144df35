// out = residual + activation(rms(x) @ weight.T + bias), for more than a few rows.
//
// A block computes WIDTH rows by 64 GROUPS columns. The weights are the tensor cores' first
// factor and x is their second, so a tile may have any multiple of 8 rows. One warp loads both
// factors into a ring of stages. It fills the ring with weights before x exists.
//
// SPLIT blocks form a cluster. Each sums over a part of the depth, and then they add up each
// other's results. That gives a small matmul enough blocks, while each has little of x to wait for.

#include "epilogue.cuh"

// The values of FACTORS. With FP8_WEIGHTS, x and the multiplying are in bfloat16.
#define BF16 0
#define FP8_WEIGHTS 1
#define FP8 2

constexpr int COLUMNS = 64 * GROUPS, CONSUMERS = GROUP_THREADS * GROUPS, THREADS = CONSUMERS + 64;
constexpr int X_BOXES = FACTORS == FP8_WEIGHTS ? 2 : 1;  // The boxes of x for a box of weights.
constexpr int MOST_STAGES = 32;

struct alignas(1024) Stage {
    u8 weights[COLUMNS][128];
    u8 x[X_BOXES][WIDTH][128];
#if FACTORS != BF16
    float scales[COLUMNS];
#endif
};

struct Shared {
    Barrier filled[MOST_STAGES], emptied[MOST_STAGES];
    float row_scales[WIDTH];
    union {
        Stage stages[1];
        float sums[WIDTH][COLUMNS + 4];  // The padding spreads a warp's writes over all banks.
    };
};

// This block's part of the work. A turn is one stage of the depth.
struct Tile {
    int part, top, first, turn, turns;

    DEVICE Tile(int rows, int all_turns) {
        part = SPLIT > 1 ? blockIdx.x : 0;
        // TMA is slow to fill in rows that do not exist, so the last tile overlaps its neighbour.
        top = max(0, min(int(blockIdx.y) * WIDTH, rows - WIDTH));
        first = blockIdx.z * COLUMNS;
        turn = all_turns * part / SPLIT;
        turns = all_turns * (part + 1) / SPLIT - turn;
    }
};

DEVICE void sync_blocks() {
    if (SPLIT > 1) sync_cluster();
    else sync_threads(0, THREADS);
}

// Loading

struct Loader {
    const TensorMap &x, &weight;
    const float* scales;  // [turns, columns]
    int rows, columns;

    DEVICE void load_weights(Shared& shared, int stage, const Tile& tile, int turn) const {
        Stage& to = shared.stages[stage];
        Barrier& filled = shared.filled[stage];
        const int scale_bytes = FACTORS == BF16 ? 0 : 4 * COLUMNS;
        filled.arrive_and_expect(128 * (COLUMNS + X_BOXES * min(rows, WIDTH)) + scale_bytes);
        const u64 l2 = gridDim.y == 1 ? EVICT_FIRST : EVICT_NORMAL;
        copy_box(to.weights, weight, tile.first, 128 * turn, filled, l2);
#if FACTORS != BF16
        copy_bytes(to.scales, scales + turn * columns + tile.first, scale_bytes, filled);
#endif
    }

    DEVICE void load_x(Shared& shared, int stage, const Tile& tile, int turn) const {
        Barrier& filled = shared.filled[stage];
        for (int box = 0; box < X_BOXES; ++box) {
            const int byte = 128 * (turn * X_BOXES + box);
            copy_box(shared.stages[stage].x[box], x, tile.top, byte, filled, EVICT_NORMAL);
        }
    }
};

// When the loads start. `TilePlan` explains these.
struct Timing {
    int stages, releases_early, fetches_early;
    const u8* following;
    int share, ahead;
};

DEVICE void load_factors(Shared& shared, const Tile& tile, const Loader& loader, Timing timing) {
    const int stages = timing.stages, early = min(stages, tile.turns);
    const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const u8* following = timing.following + u64(block) * timing.share;
    if (timing.releases_early) release_next();
    prefetch_map(loader.x);
#pragma unroll 1
    for (int i = 0; i < early; ++i) loader.load_weights(shared, i, tile, tile.turn + i);
    if (timing.ahead && timing.fetches_early) prefetch_bytes(following, timing.ahead);
    await_inputs();
#pragma unroll 1
    for (int i = 0; i < early; ++i) loader.load_x(shared, i, tile, tile.turn + i);
    RingPlace place;
    for (int i = early; i < tile.turns; ++i, place.advance(stages)) {
        shared.emptied[place.index].wait(place.parity);
        loader.load_weights(shared, place.index, tile, tile.turn + i);
        loader.load_x(shared, place.index, tile, tile.turn + i);
    }
    release_next();
    if (timing.ahead && !timing.fetches_early) {
        const int last = tile.turns - 1;
        shared.filled[last % stages].wait(last / stages % 2);
        prefetch_bytes(following, timing.ahead);
    }
}

// Work out the factor of each row that this block finishes. `parts` add up to a row's sum of
// squares. If x is in fp8, there is one part, which is the factor itself.
DEVICE void load_row_scales(
    Shared& shared, const Tile& tile, const float* parts, int count, int rows, int depth, float eps
) {
    const float inverse_depth = 1.0f / depth;
    await_inputs();
    const int lane = threadIdx.x % 32;
    for (int row = (lane / 8 * SPLIT + tile.part) * 8 + lane % 8; row < WIDTH; row += 32 * SPLIT) {
        float scale = 1;
        if (tile.top + row < rows) {
            const float* own = parts + (tile.top + row) * count;
            float sum = 0;
            for (int start = 0; start < count; start += 32) {
                float found[32];
#pragma unroll
                for (int i = 0; i < 32; ++i) found[i] = start + i < count ? own[start + i] : 0;
#pragma unroll
                for (float part : found) sum += part;
            }
            scale = FACTORS == FP8 ? sum : fast_rsqrt(sum * inverse_depth + eps);
        }
        shared.row_scales[row] = scale;
    }
}

// Multiplying

struct Multiplier {
    const int group, lane = threadIdx.x % 32, column = threadIdx.x / 32 * 16 + lane / 4;
    float sums[WIDTH / 2] = {};  // This lane has `column` and `column + 8`.
    float units[2] = {1, 1};     // With both factors in fp8, the sums are multiples of these.

    // Start to add a stage's product. Only bfloat16 can start before the last stage is done.
    DEVICE void start(const Stage& stage) {
        const u64 a = swizzled_matrix(stage.weights[64 * group]), b = swizzled_matrix(stage.x);
        constexpr int NEXT = 2;  // In a matrix's descriptor, this is a step of 32 bytes.
#if FACTORS == BF16
        begin_multiplying();
#pragma unroll
        for (int k = 0; k < 4; ++k) multiply(sums, a + NEXT * k, b + NEXT * k);
#elif FACTORS == FP8_WEIGHTS
        u32 wide[8][4];
        widen_weights(stage, wide);
        begin_multiplying();
#pragma unroll
        for (int k = 0; k < 8; ++k) multiply(sums, wide[k], b + k / 4 * 8 * WIDTH + NEXT * (k % 4));
#else
        change_units(stage);
        begin_multiplying();
#pragma unroll
        for (int k = 0; k < 4; ++k) multiply_fp8(sums, a + NEXT * k, b + NEXT * k);
#endif
        commit_multiplying();
    }

#if FACTORS != BF16
    DEVICE void widen_weights(const Stage& stage, u32 (&wide)[8][4]) {
        const int row = threadIdx.x / 32 * 16 + lane % 16;
#pragma unroll
        for (int k = 0; k < 8; k += 2) {
            u32 bytes[4];
            load_matrices(bytes, &stage.weights[row][16 * ((k + lane / 16) ^ row % 8)]);
#pragma unroll
            for (int m = 0; m < 4; ++m) {
                const u32 scale = widening_scale(stage.scales[column + m % 2 * 8]);
                wide[k + m / 2][m % 2] = widen(bytes[m] << 8, scale);
                wide[k + m / 2][m % 2 + 2] = widen(bytes[m], scale);
            }
        }
    }

    // Express the sums in this stage's scales. Those are powers of two, so nothing is lost.
    DEVICE void change_units(const Stage& stage) {
        float ratios[2];
        for (int h = 0; h < 2; ++h) {
            const float scale = stage.scales[column + 8 * h];
            ratios[h] = __fdividef(units[h], scale), units[h] = scale;
        }
#pragma unroll
        for (int s = 0; s < WIDTH / 2; ++s) sums[s] *= ratios[s / 2 % 2];
    }
#endif

    // Multiply all stages, and leave the sums in shared memory.
    DEVICE void run(Shared& shared, const Tile& tile, int stages) {
        constexpr int PENDING = FACTORS == BF16;
        RingPlace place;
        for (int i = 0, previous = 0; i < tile.turns; ++i, place.advance(stages)) {
            shared.filled[place.index].wait(place.parity);
            start(shared.stages[place.index]);
            await_sums<PENDING>(sums);
            if (i >= PENDING && lane == 0)
                shared.emptied[PENDING ? previous : place.index].arrive();
            previous = place.index;
        }
        await_sums<0>(sums);
        sync_threads(1, CONSUMERS);  // The sums take the place of the stages.
#pragma unroll
        for (int s = 0; s < WIDTH / 2; ++s) {
            const int row = s / 4 * 8 + lane % 4 * 2 + s % 2, h = s / 2 % 2;
            shared.sums[row][column + 8 * h] = sums[s] * units[h];
        }
    }
};

// Finishing. A thread has four adjacent columns, so a pass covers 8 rows, and the blocks of a split
// take turns with the passes.

constexpr int PASSES = (WIDTH / 8 + SPLIT - 1) / SPLIT;
constexpr bool SCALED = NORM || FACTORS == FP8;

struct Finisher {
    const int own, top_row;  // The first of this thread's columns and rows, within the tile.
    int rows_left = 0;       // The rows from that one on that exist. If its columns do not, none.
    float4 biases = {};
    uint2 addends[PASSES] = {};

    DEVICE Finisher(const Tile& tile, int rows, int columns, const bf16* bias)
        : own(threadIdx.x % (COLUMNS / 4) * 4),
          top_row(8 * tile.part + threadIdx.x / (COLUMNS / 4)) {
        if (tile.first + own >= columns) return;
        rows_left = min(WIDTH, rows) - top_row;
        if (bias) biases = unpacked(*(const uint2*)(bias + tile.first + own));
    }

    // Where this thread's first cell lies in a matrix.
    DEVICE int cell(const Tile& tile, int stride) const {
        return (tile.top + top_row) * stride + tile.first + own;
    }

    DEVICE void load_residual(const Tile& tile, const bf16* residual, int stride) {
        residual += cell(tile, stride);
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass, residual += 8 * SPLIT * stride)
            if (8 * SPLIT * pass < rows_left) addends[pass] = *(const uint2*)residual;
    }

    DEVICE float4 total(const float* sums) const {
        if (SPLIT == 1) return *(const float4*)sums;
        float4 y = load_from(0, sums);
#pragma unroll
        for (int part = 1; part < SPLIT; ++part) y = y + load_from(part, sums);
        return y;
    }

    // `squares` is [rows, columns / 64], and gets the results' sums of squares for the next norm.
    DEVICE void finish(
        const Shared& shared, const Tile& tile, int columns, Results* out, float* squares
    ) {
        constexpr int BATCH = SPLIT > 4 ? 1 : 8 / SPLIT;  // The loads of this many passes overlap.
        out += cell(tile, columns) / 4, squares += cell(tile, columns) / 64;
#pragma unroll
        for (int start = 0; start < PASSES; start += BATCH) {
            float4 results[BATCH];
#pragma unroll
            for (int pass = start; pass < min(start + BATCH, PASSES); ++pass) {
                const int wanted = top_row + 8 * SPLIT * pass;
                const int row = WIDTH % (8 * SPLIT) ? min(wanted, WIDTH - 1) : wanted;
                const float scale = SCALED ? shared.row_scales[row] : 1;
                results[pass - start] =
                    finished(total(&shared.sums[row][own]), scale, biases, addends[pass]);
            }
#pragma unroll
            for (int pass = start; pass < min(start + BATCH, PASSES); ++pass) {
                const float4 y = results[pass - start];
                const int down = 8 * SPLIT * pass;
                if (down < rows_left) out[down / 4 * columns] = y;
                if (!SQUARES) continue;
                const float sum = sum_of_lanes<16>(y.x * y.x + y.y * y.y + y.z * y.z + y.w * y.w);
                if (down < rows_left && own % 64 == 0) squares[down * (columns / 64)] = sum;
            }
        }
    }
};

KERNEL(THREADS, RESIDENT) matmul(
    TENSOR_MAP x, TENSOR_MAP weight, const float* weight_scales, const bf16* bias,
    const float* x_parts, int part_count, float eps, const bf16* residual, int residual_stride,
    Results* out, float* out_squares, int rows, int columns, int depth, int stages,
    int releases_early, int fetches_early, const u8* following, int share, int ahead
) {
    Shared& shared = *(Shared*)shared_memory();
    const int warp = uniform(threadIdx.x / 32), turn_depth = FACTORS == BF16 ? 64 : 128;
    const Tile tile(rows, (depth + turn_depth - 1) / turn_depth);
    if (threadIdx.x % 32 == 0) {
        for (int stage = warp; stage < stages; stage += THREADS / 32) {
            shared.filled[stage].set_up(1);
            shared.emptied[stage].set_up(4 * GROUPS);
        }
    }
    sync_threads(0, THREADS);

    if (warp < 4 * GROUPS) {
        // The residual is loaded as early as there are registers for it.
        constexpr bool EARLY = PASSES <= 8 && WIDTH <= 64;
        Finisher finisher(tile, rows, columns, bias);
        await_inputs();
        if (RESIDUAL && EARLY) finisher.load_residual(tile, residual, residual_stride);
        Multiplier{warp / 4}.run(shared, tile, stages);
        if (RESIDUAL && !EARLY) finisher.load_residual(tile, residual, residual_stride);
        sync_blocks();
        finisher.finish(shared, tile, columns, out, out_squares);
    } else {
        if (warp == 4 * GROUPS && threadIdx.x % 32 == 0)
            load_factors(
                shared, tile, {x, weight, weight_scales, rows, columns},
                {stages, releases_early, fetches_early, following, share, ahead}
            );
        if (SCALED && warp > 4 * GROUPS)
            load_row_scales(shared, tile, x_parts, part_count, rows, depth, eps);
        __syncwarp();
        sync_blocks();
    }
    if (SPLIT > 1) meet_cluster();  // A block's sums must outlive its neighbours' reads.
}
