"""The engine's link, with plain sockets for its parent and its front ends."""

import socket

import pytest

from motet.engine import messages as m
from motet.engine import wire
from motet.engine.core.link import Link


class Peer:
    def __init__(self, connection):
        self.connection, self.inbox = connection, wire.Inbox(connection)

    def send(self, *messages):
        self.connection.sendall(wire.pack(messages))


@pytest.fixture
def linked():
    """A link with three places, its parent, and two front ends."""
    ours, theirs = socket.socketpair()
    link, peers = Link(theirs), [Peer(ours)]
    link.places = 3
    for _ in range(2):
        near, far = socket.socketpair()
        with far:
            socket.send_fds(ours, [wire.pack([m.Attach()])], [far.fileno()])
        assert link.receive(0) == []
        peers.append(Peer(near))
    assert peers[0].inbox.read() == [wire.SocketTaken()] * 2
    yield link, *peers
    for peer in peers:
        peer.connection.close()


def submit(id, **fields):
    return m.Submit(id, m.Job(None, None, 1, **fields))


def test_an_event_goes_to_whoever_asked_and_the_rest_to_the_parent(linked):
    link, parent, first, second = linked
    first.send(submit(1))
    second.send(submit(2))
    assert len(link.receive(0)) == 2
    events = [m.Audio(2, b"b"), m.Audio(1, b"a"), m.Stats(), m.Failed(2, "", ""), m.Audio(2, b"c")]
    link.send(events)
    assert first.inbox.read() == [events[1]]
    assert second.inbox.read() == [events[0], events[3]]
    assert parent.inbox.read() == [m.Stats()]


def test_a_lost_front_end_gives_up_its_own_jobs_and_utterances(linked):
    link, _, first, second = linked
    link.places = None
    first.send(submit(1, utterance=7, last=False), submit(2, utterance=8, last=False), submit(3))
    first.send(m.Release(8), m.Cancel(2))
    second.send(submit(4, utterance=9, last=False))
    link.receive(0)
    link.send([m.Failed(1, "", "")])
    first.inbox.read()
    first.connection.close()
    assert link.receive(0) == [m.Cancel(3), m.Release(7)]


def test_front_ends_hear_of_each_other_only_while_the_engine_is_full(linked):
    link, _, first, second = linked
    first.send(submit(1), submit(2))
    link.receive(0)
    assert first.inbox.read() == second.inbox.read() == []
    second.send(submit(3))
    link.receive(0)
    assert first.inbox.read() == [m.TakenElsewhere(1)]
    assert second.inbox.read() == [m.TakenElsewhere(2)]
    first.send(m.Cancel(1))
    link.receive(0)
    assert first.inbox.read() == second.inbox.read() == [m.TakenElsewhere(0)]


def test_a_front_end_that_does_not_read_holds_up_no_other(linked):
    link, _, first, second = linked
    first.send(submit(1))
    second.send(submit(2))
    link.receive(0)
    flood = [m.Audio(1, bytes([n]) * 1_000_000) for n in range(20)]
    for audio in flood:
        link.send([audio])
    link.send([m.Audio(2, b"b")])
    assert second.inbox.read() == [m.Audio(2, b"b")]
    received = []
    while len(received) < len(flood):
        received += first.inbox.read()
    assert received == flood
