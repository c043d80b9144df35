// A streaming convolution of a narrow signal, or a whole residual unit.
//
// A warp group takes 64 time steps of one frame. It loads them once, with the steps before them,
// and each tap reads that same buffer from another row. In a UNIT, the activated sums are the
// first factor of a second convolution of one tap, and never leave the registers.
//
// Blocks stay until all steps are done. If the weights fit in shared memory they are loaded once,
// and the groups drift apart, so that some multiply while others apply their snakes. Otherwise
// the weights go round a ring that all groups read.

#include "stream.cuh"

constexpr int STEPS = 64;
constexpr int CONSUMERS = GROUP_THREADS * GROUPS,
              THREADS = CONSUMERS + (WIDTH > 128 ? GROUP_THREADS : 32);
// The last convolution makes its COLUMNS channels in passes of PASS_WIDTH. A unit's first one makes
// all of its channels at once.
constexpr int PASSES = (COLUMNS + PASS_WIDTH - 1) / PASS_WIDTH;
constexpr int INNER = UNIT ? WIDTH : 0, ALL_CHANNELS = INNER + PASSES * PASS_WIDTH;
// The weights come in slices of SLICE values, in the order of their use.
constexpr int SLICES = (UNIT ? (TAPS + 1) * WIDTH : TAPS * ALL_CHANNELS) * CHANNELS / SLICE;
constexpr bool RESIDENT = STAGES == SLICES;

// What follows a convolution's sum, for two adjacent channels.
struct alignas(16) Ends {
    float alpha[2], gain[2];
};

struct Shared {
    bf16 weights[STAGES][SLICE];
    bf16 inputs[GROUPS][CHANNELS / 8][INPUT_ROWS][8];
    Ends ends[ALL_CHANNELS / 2];
    float2 biases[ALL_CHANNELS / 2];
    Barrier filled[STAGES], emptied[STAGES];
};

DEVICE int runs_in_frame(const Batch& batch) { return (batch.rate + STEPS - 1) / STEPS; }

// Up to 64 steps of one frame. A run after the batch's last one has no steps.
struct Run : Moment {
    int steps;

    DEVICE static Run at(const Batch& batch, u32 index) {
        const int entry = index / runs_in_frame(batch), step = index % runs_in_frame(batch) * STEPS;
        const bool exists = entry < batch.entries;
        return {{batch, exists ? entry : 0, step}, exists ? min(STEPS, batch.rate - step) : 0};
    }

    DEVICE void prefetch(const bf16* chunks) const {
        if (steps) prefetch_bytes(chunks + (long long)row * CHANNELS, 2 * steps * CHANNELS);
    }
};

DEVICE void load_weights(Shared& shared, const bf16* weights, int rounds) {
    RingPlace place;
    for (int i = 0; i < (RESIDENT ? 1 : rounds) * SLICES; ++i, place.advance(STAGES)) {
        if (i >= STAGES) shared.emptied[place.index].wait(place.parity ^ 1);
        Barrier& filled = shared.filled[place.index];
        filled.arrive_and_expect(2 * SLICE);
        copy_bytes(shared.weights[place.index], weights + i % SLICES * SLICE, 2 * SLICE, filled);
    }
}

DEVICE u32 snake(float low, float high, const Ends& ends) {
    return pack_bf16(
        snake(low, ends.alpha[0], ends.gain[0]), snake(high, ends.alpha[1], ends.gain[1])
    );
}

// One warp group.
struct Worker {
    Shared& shared;
    const Batch& batch;
    const int group;
    const int lane = threadIdx.x % 32, row = threadIdx.x % GROUP_THREADS / 32 * 16 + lane / 4;
    RingPlace place;
    int unreleased = -1;

    DEVICE void load_inputs(const Run& run, const Signal& x) {
#pragma unroll
        for (int top = 0; top < INPUT_ROWS; top += GROUP_THREADS / 4) {
            const int own = top + threadIdx.x % GROUP_THREADS / 4;
            if (own >= run.steps + x.tail) break;
            const bf16* source = run.source(batch, x, own - x.tail);
            const bf16* from = (source ? source : x.chunks) + lane % 4 * 8;
#pragma unroll
            for (int piece = 0; piece < CHANNELS / 8; piece += 4)
                copy_16(shared.inputs[group][piece + lane % 4][own], from + 8 * piece, source);
        }
    }

    // Of the channels from `first` on, this lane's j-th pair has its ends and biases here.
    DEVICE int pair_of(int first, int j) const { return first / 2 + 4 * j + lane % 4; }

    template <int COUNT>
    DEVICE void start_from_biases(float (&sums)[COUNT], int first) {
#pragma unroll
        for (int j = 0; j < COUNT / 4; ++j) {
            const float2 bias = shared.biases[pair_of(first, j)];
            sums[4 * j] = sums[4 * j + 2] = bias.x, sums[4 * j + 1] = sums[4 * j + 3] = bias.y;
        }
    }

    DEVICE void release_slice() {
        if (!RESIDENT && lane == 0 && unreleased >= 0) shared.emptied[unreleased].arrive();
        unreleased = -1;
    }

    // Multiply by the next tap's weights. `input(k)` is the factor for its k-th 16 channels.
    template <int COUNT, typename Input>
    DEVICE void multiply_tap(float (&sums)[COUNT], Input input) {
        constexpr int ROWS = 2 * COUNT, IN_SLICE = SLICE / ROWS / 16;
        static_assert(CHANNELS % (16 * IN_SLICE) == 0, "A tap must be a whole number of slices.");
#pragma unroll
        for (int start = 0; start < CHANNELS / 16; start += IN_SLICE) {
            shared.filled[place.index].wait(RESIDENT ? 0 : place.parity);
            const u64 weights = piecewise_matrix(shared.weights[place.index], ROWS);
            begin_multiplying();
#pragma unroll
            for (int k = 0; k < IN_SLICE; ++k)
                multiply(sums, input(start + k), weights + 2 * k * ROWS);
            commit_multiplying();
            if (!RESIDENT) await_sums<1>(sums);
            release_slice();
            unreleased = place.index;
            place.advance(STAGES);
        }
    }

    template <int COUNT>
    DEVICE void finish_multiplying(float (&sums)[COUNT]) {
        await_sums<0>(sums);
        release_slice();
    }

    DEVICE void convolve(float (&sums)[WIDTH / 2], int first, int dilation) {
        start_from_biases(sums, first);
        u64 inputs = piecewise_matrix(shared.inputs[group], INPUT_ROWS);
#pragma unroll 1
        for (int tap = 0; tap < TAPS; ++tap, inputs += dilation)
            multiply_tap(sums, [&](int k) { return inputs + 2 * k * INPUT_ROWS; });
        finish_multiplying(sums);
    }

    // Start to load the next run, once all four warps are done with this one's inputs.
    DEVICE void replace_inputs(const Run& next, const Signal& x) {
        sync_threads(1 + group, GROUP_THREADS);
        if (next.steps) load_inputs(next, x);
    }

    // The last weights' rows are ordered so that, of each 32 channels, a lane has 8 adjacent ones.
    using Addends = uint4[PASS_WIDTH / 32 + (COLUMNS == 1)][2];

    DEVICE void load_residual(Addends& addends, const Run& run, int pass, const Signal& residual) {
        for (int h = 0; h < 2; ++h) {
            const int step = row + 8 * h;
            const bf16* source = residual.chunks + (long long)(run.row + step) * CHANNELS;
            if (residual.tail) source = run.source(batch, residual, step - residual.tail);
            if (!source || step >= run.steps) continue;
#pragma unroll
            for (int c = 0; c < PASS_WIDTH / 32; ++c)
                addends[c][h] = *(const uint4*)(source + pass * PASS_WIDTH + 32 * c + lane % 4 * 8);
        }
    }

    DEVICE void store(
        const float* sums, const Addends& addends, const Run& run, int pass, bf16* out, bf16* raw
    ) {
#pragma unroll
        for (int c = 0; c < PASS_WIDTH / 32; ++c) {
            u32 plain[2][4], activated[2][4];
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const Ends ends = shared.ends[pair_of(INNER + pass * PASS_WIDTH, 4 * c + j)];
                for (int h = 0; h < 2; ++h) {
                    float low = sums[16 * c + 4 * j + 2 * h],
                          high = sums[16 * c + 4 * j + 2 * h + 1];
                    const u32 addend = ((const u32*)&addends[c][h])[j];
                    if (UNIT) low += low_of(addend), high += high_of(addend);
                    plain[h][j] = pack_bf16(low, high), activated[h][j] = snake(low, high, ends);
                }
            }
            for (int h = 0; h < 2; ++h) {
                if (row + 8 * h >= run.steps) continue;
                const long long step = run.row + row + 8 * h;
                const long long cell = step * COLUMNS + pass * PASS_WIDTH + 32 * c + lane % 4 * 8;
                const u32 *a = activated[h], *p = plain[h];
                *(uint4*)(out + cell) = {a[0], a[1], a[2], a[3]};
                if (raw) *(uint4*)(raw + cell) = {p[0], p[1], p[2], p[3]};
            }
        }
    }

    // A codec's last convolution has one output channel, and no snake.
    DEVICE void store_samples(const float* sums, const Run& run, float* out) {
        for (int h = 0; h < 2; ++h)
            if (lane % 4 == 0 && row + 8 * h < run.steps) out[run.row + row + 8 * h] = sums[2 * h];
    }
};

// `residual` is added `residual_tail` steps late.
KERNEL(THREADS, 1) narrow_conv(
    const bf16* x, const bf16* x_history, int dilation, const int* slots, const int* positions,
    const int* before, const int* totals, int entries, int rate, int lag, int history_stride,
    const bf16* residual, const bf16* residual_history, int residual_tail, const bf16* weights,
    const Ends* ends, const float2* biases, void* out, bf16* raw
) {
    Shared& shared = *(Shared*)shared_memory();
    const Batch batch = {slots, positions, before, totals, entries, rate, lag, history_stride};
    const int group = uniform(threadIdx.x / GROUP_THREADS), stride = gridDim.x * GROUPS;
    const int rounds = (entries * runs_in_frame(batch) - blockIdx.x * GROUPS + stride - 1) / stride;
    if (threadIdx.x < STAGES) {
        shared.filled[threadIdx.x].set_up(1);
        shared.emptied[threadIdx.x].set_up(4 * GROUPS);
    }
    for (int i = threadIdx.x; i < ALL_CHANNELS / 2; i += THREADS)
        shared.ends[i] = ends[i], shared.biases[i] = biases[i];
    sync_threads(0, THREADS);
    if (group == GROUPS) {
        if (WIDTH > 128 && GROUPS == 3) shrink_registers<24>();
        if (threadIdx.x == CONSUMERS) load_weights(shared, weights, rounds);
        return;
    }

    if (WIDTH > 128 && GROUPS == 3) grow_registers<160>();
    await_inputs();
    release_next();
    const Signal input = {x, x_history, (TAPS - 1) * dilation};
    Worker worker = {shared, batch, group};
    int index = blockIdx.x * GROUPS + group;
    Run run = Run::at(batch, index);
    if (run.steps) worker.load_inputs(run, input);
    await_copies();
    for (int round = 0; round < rounds; ++round) {
        const Run next = Run::at(batch, index += stride);
        if (threadIdx.x % GROUP_THREADS == 0) {
            if (UNIT) run.prefetch(residual);
            next.prefetch(x);
        }
        sync_threads(1 + group, GROUP_THREADS);
#if UNIT
        float inner[WIDTH / 2];
        u32 activated[WIDTH / 4];
        worker.convolve(inner, 0, dilation);
        worker.replace_inputs(next, input);
#pragma unroll
        for (int i = 0; i < WIDTH / 4; ++i)
            activated[i] =
                snake(inner[2 * i], inner[2 * i + 1], shared.ends[worker.pair_of(0, i / 2)]);
#endif
#pragma unroll 1
        for (int pass = 0; pass < PASSES; ++pass) {
            float sums[PASS_WIDTH / 2];
            Worker::Addends addends = {};
#if UNIT
            worker.start_from_biases(sums, INNER + pass * PASS_WIDTH);
            worker.multiply_tap(sums, [&](int k) -> const u32* { return activated + 4 * k; });
            worker.finish_multiplying(sums);
            if (pass == 0) await_copies();  // After a store, this would also wait for that.
            worker.load_residual(addends, run, pass, {residual, residual_history, residual_tail});
#else
            worker.convolve(sums, pass * PASS_WIDTH, dilation);
            if (pass == PASSES - 1) worker.replace_inputs(next, input), await_copies();
#endif
            if (COLUMNS == 1) worker.store_samples(sums, run, (float*)out);
            else worker.store(sums, addends, run, pass, (bf16*)out, raw);
        }
        run = next;
    }
}
