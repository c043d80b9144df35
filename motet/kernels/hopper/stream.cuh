// Finds a convolution's inputs in a batch of chunks and in the streams' histories, and applies the
// snake. `reference/conv.py` defines both. A signal has CHANNELS values for each time step.

#include "common.cuh"

// A layer's input: this call's steps, and for each slot a ring with the `tail` steps before those.
struct Signal {
    const bf16 *chunks, *history;
    int tail;
};

// The columns of `Frames`, and the layer's place in the codec.
struct Batch {
    const int *slots, *positions, *before, *totals;
    int entries, rate, lag, history_stride;
};

// One time step of the batch.
struct Moment {
    int row;       // Its row in the batch.
    int in_chunk;  // How many steps of its chunk come before it.
    int time;      // How many steps of its stream do.
    int end;       // Inputs at this time and later are the padding after the stream's end.
    int slot;

    DEVICE Moment(const Batch& batch, int entry, int step)
        : row(entry * batch.rate + step),
          in_chunk(batch.before[entry] * batch.rate + step),
          time(batch.positions[entry] * batch.rate + step),
          end(batch.totals[entry] * batch.rate + batch.lag),
          slot(batch.slots[entry]) {}

    // Point to the input `offset` steps later, or return null if that input is zero.
    DEVICE const bf16* source(const Batch& batch, const Signal& signal, int offset) const {
        if (time + offset < batch.lag || time + offset >= end) return nullptr;
        if (offset >= -in_chunk) return signal.chunks + (long long)(row + offset) * CHANNELS;
        const bf16* ring = signal.history + (long long)slot * batch.history_stride;
        return ring + u32(time + offset) % signal.tail * CHANNELS;
    }
};

// This uses the hardware's sine, whose error is far below bfloat16's.
DEVICE float snake(float x, float alpha, float gain) {
    const float sine = __sinf(x * alpha);
    return x + gain * sine * sine;
}
