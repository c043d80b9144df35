import asyncio
import dataclasses
import pickle
import random
import socket

from motet.engine import wire
from motet.engine.endpoint import Endpoint
from motet.engine.messages import Audio
from tests.servers import PATIENCE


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


def test_every_field_of_audio_crosses():
    audio = Audio(*range(1, len(dataclasses.fields(Audio)) + 1))
    assert pickle.loads(pickle.dumps(audio)) == audio


async def test_sockets_cross_in_order_with_messages_that_overflow_the_socket():
    left, right = socket.socketpair()
    received, lost = [], asyncio.Event()

    def deliver(message):
        if isinstance(message, int):
            with receiver.take_socket() as attached:
                message = message, attached.recv(1)[0]
        received.append(message)

    sender, receiver = Endpoint(left, None), Endpoint(right, deliver, lost.set)
    rng, expected = random.Random(0), []
    for number in range(50):
        filler = rng.randbytes(rng.choice([0, 10, 400_000]))
        ours, theirs = socket.socketpair()
        with ours:
            ours.send(bytes([number]))
        sender.send(filler)
        sender.send_socket(number, theirs)
        expected += [filler, (number, number)]
    async with asyncio.timeout(PATIENCE):
        while sender.untaken:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        sender.close()
        await lost.wait()
    assert received == expected
