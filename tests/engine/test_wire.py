import random

from motet.engine import wire


def test_messages_of_any_size_survive_any_division_into_reads():
    rng = random.Random(0)
    sizes = [0, 3, 5_000_000, 70_000, 900_000, 900_000, 900_000, 1, 12_000_000, 5]
    sent = [rng.randbytes(size) for size in sizes]
    data = memoryview(b"".join(wire.pack([message]) for message in sent))
    unpacker, received = wire.Unpacker(), []
    while data:
        space = unpacker.space()
        size = min(len(space), len(data), rng.choice([1, 3, 200_000, 3_000_000]))
        space[:size], data = data[:size], data[size:]
        received += unpacker.filled(size)
    assert received == sent
