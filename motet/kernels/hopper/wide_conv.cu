// A streaming convolution of many channels, as a matmul with a row for each time step.
//
// A tile has 64 GROUPS time steps and WIDTH output channels. One warp group fills a ring of stages,
// each with 64 input channels of one tap, and the others multiply. Blocks stay until all tiles are
// done, so the next tile is loaded while this one is stored.

#include "stream.cuh"

constexpr int STEPS = 64 * GROUPS, ACROSS = COLUMNS / WIDTH;
constexpr int CONSUMERS = GROUP_THREADS * GROUPS, THREADS = CONSUMERS + GROUP_THREADS;

struct alignas(1024) Stage {
    u8 inputs[STEPS][128], weights[WIDTH][128];
};

struct Shared {
    Stage stages[STAGES];
    const bf16* sources[TAPS][STEPS];
    Barrier filled[STAGES], emptied[STAGES];
};

DEVICE void find_sources(
    Shared& shared, const Batch& batch, const Signal& x, int top, int dilation
) {
    sync_threads(1, GROUP_THREADS);
    for (int step = threadIdx.x % GROUP_THREADS; step < STEPS; step += GROUP_THREADS) {
        const u32 row = min(top + step, batch.entries * batch.rate - 1);
        const Moment moment(batch, row / batch.rate, row % batch.rate);
#pragma unroll 1
        for (int tap = 0; tap < TAPS; ++tap)
            shared.sources[tap][step] = TAPS == 1
                                            ? x.chunks + u64(row) * CHANNELS
                                            : moment.source(batch, x, tap * dilation - x.tail);
    }
    sync_threads(1, GROUP_THREADS);
}

// A thread copies the same 16 bytes of every 16th row. Of each 32 rows of weights, those go to a
// lane's sums that give it 8 adjacent channels.
DEVICE void load_tile(Shared& shared, RingPlace& place, const bf16* weight) {
    constexpr int DEPTH = TAPS * CHANNELS;
    const int row = threadIdx.x % GROUP_THREADS / 8, piece = threadIdx.x % 8;
    const int byte = 16 * (piece ^ row % 8);
    weight += (row % 8 / 2 * 8 + row / 8 * 2 + row % 2) * DEPTH + 8 * piece;
#pragma unroll 1
    for (int k = 0; k < DEPTH; k += 64, place.advance(STAGES)) {
        const bf16* sources[STEPS / 16];
#pragma unroll
        for (int i = 0; i < STEPS / 16; ++i)
            sources[i] = shared.sources[k / CHANNELS][row + 16 * i];
        Stage& stage = shared.stages[place.index];
        shared.emptied[place.index].wait(place.parity ^ 1);
#pragma unroll
        for (int i = 0; i < STEPS / 16; ++i) {
            const bf16* from = sources[i] ? sources[i] + k % CHANNELS + 8 * piece : weight;
            copy_16(&stage.inputs[row + 16 * i][byte], from, sources[i]);
        }
#pragma unroll
        for (int i = 0; i < WIDTH / 16; ++i)
            copy_16(
                &stage.weights[row + 16 * i][byte], weight + (i / 2 * 32 + i % 2 * 4) * DEPTH + k,
                true
            );
        shared.filled[place.index].arrive_after_copies();
    }
}

DEVICE void multiply_tile(Shared& shared, RingPlace& place, int group, float (&sums)[WIDTH / 2]) {
    const bool releases = threadIdx.x % 32 == 0;
    int previous = 0;
#pragma unroll 1
    for (int k = 0; k < TAPS * CHANNELS; k += 64, place.advance(STAGES)) {
        const Stage& stage = shared.stages[place.index];
        const u64 a = swizzled_matrix(stage.inputs[64 * group]), b = swizzled_matrix(stage.weights);
        shared.filled[place.index].wait(place.parity);
        begin_multiplying();
#pragma unroll
        for (int i = 0; i < 4; ++i) multiply(sums, a + 2 * i, b + 2 * i);
        commit_multiplying();
        await_sums<1>(sums);
        if (k && releases) shared.emptied[previous].arrive();
        previous = place.index;
    }
    await_sums<0>(sums);
    if (releases) shared.emptied[previous].arrive();
}

KERNEL(THREADS, 1) wide_conv(
    const bf16* x, const bf16* x_history, int dilation, const int* slots, const int* positions,
    const int* before, const int* totals, int entries, int rate, int lag, int history_stride,
    const bf16* weight, const bf16* bias, const float* alpha, const float* gain,
    const bf16* residual, bf16* out, bf16* raw
) {
    Shared& shared = *(Shared*)shared_memory();
    const int group = uniform(threadIdx.x / GROUP_THREADS), rows = entries * rate;
    const int tiles = (rows + STEPS - 1) / STEPS * ACROSS;
    if (threadIdx.x < STAGES) {
        shared.filled[threadIdx.x].set_up(GROUP_THREADS);
        shared.emptied[threadIdx.x].set_up(4 * GROUPS);
    }
    sync_threads(0, THREADS);
    RingPlace place;
    await_inputs();
    release_next();

    if (group == GROUPS) {
        const Batch batch = {slots, positions, before, totals, entries, rate, lag, history_stride};
        for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
            find_sources(
                shared, batch, {x, x_history, (TAPS - 1) * dilation}, tile / ACROSS * STEPS,
                dilation
            );
            load_tile(shared, place, weight + tile % ACROSS * WIDTH * TAPS * CHANNELS);
        }
        await_copies();
        return;
    }

    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        const int row = tile / ACROSS * STEPS + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
        const int first = tile % ACROSS * WIDTH + threadIdx.x % 4 * 8;
        const u64 cell = u64(row) * COLUMNS + first;
        float sums[WIDTH / 2];
#pragma unroll
        for (int c = 0; c < WIDTH / 32; ++c) {
            const uint4 biases = *(const uint4*)(bias + first + 32 * c);
            if (threadIdx.x % 32 < 8)
                prefetch_near((threadIdx.x % 8 < 4 ? alpha : gain) + first + 32 * c);
#pragma unroll
            for (int h = 0; h < 2; ++h) {
                uint4 addends = {};
                if (RESIDUAL && row + 8 * h < rows)
                    addends = *(const uint4*)(residual + cell + 8 * h * COLUMNS + 32 * c);
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    const u32 own = ((const u32*)&biases)[j], addend = ((const u32*)&addends)[j];
                    sums[16 * c + 4 * j + 2 * h] = low_of(own) + low_of(addend);
                    sums[16 * c + 4 * j + 2 * h + 1] = high_of(own) + high_of(addend);
                }
            }
        }
        multiply_tile(shared, place, group, sums);
#pragma unroll
        for (int c = 0; c < WIDTH / 32; ++c) {
            alignas(16) float alphas[8], gains[8];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                ((float4*)alphas)[i] = load_constant((const float4*)(alpha + first + 32 * c) + i);
                ((float4*)gains)[i] = load_constant((const float4*)(gain + first + 32 * c) + i);
            }
#pragma unroll
            for (int h = 0; h < 2; ++h) {
                u32 p[4], a[4];
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    const float low = sums[16 * c + 4 * j + 2 * h],
                                high = sums[16 * c + 4 * j + 2 * h + 1];
                    p[j] = pack_bf16(low, high);
                    a[j] = pack_bf16(
                        snake(low, alphas[2 * j], gains[2 * j]),
                        snake(high, alphas[2 * j + 1], gains[2 * j + 1])
                    );
                }
                if (row + 8 * h >= rows) continue;
                *(uint4*)(out + cell + 8 * h * COLUMNS + 32 * c) = {a[0], a[1], a[2], a[3]};
                if (raw)
                    *(uint4*)(raw + cell + 8 * h * COLUMNS + 32 * c) = {p[0], p[1], p[2], p[3]};
            }
        }
    }
}
