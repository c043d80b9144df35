"""The queue, the continuous batcher and the vocoder worker, in a process of their own."""
