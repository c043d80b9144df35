"""Counts a worker's connections and their input, and decides who gives way at the limits.

The oldest unfinished one gives way, not the newcomer. An ordinary request arrives in moments, so
a flood of slow clients pushes out only its own kind. Accepted work is never pushed out.
"""

from typing import Protocol

from motet.server import limits


class Client(Protocol):
    """What `Capacity` needs of a connection."""

    @property
    def may_be_evicted(self) -> bool:
        """Whether closing the connection would lose no accepted work."""

    @property
    def input_accepted(self) -> bool:
        """Whether its input, but for a small part, belongs to work that is being served."""

    def abort(self) -> None: ...

    def refuse_input(self) -> None: ...


class Capacity:
    def __init__(self) -> None:
        self.shared_bytes = 0
        # Both dicts are in order of age, oldest first.
        self._clients: dict[Client, None] = {}
        self._large_inputs: dict[Client, int] = {}

    def admit(self, client: Client) -> bool:
        """Count a new connection. Return False if there is no room, and none can be made."""
        if len(self._clients) >= limits.MAX_CONNECTIONS:
            oldest = next((other for other in self._clients if other.may_be_evicted), None)
            if oldest is None:
                return False
            self.remove(oldest)
            oldest.abort()
        self._clients[client] = None
        return True

    def renew(self, client: Client) -> None:
        """Make a connection the youngest, because one of its requests has begun or ended."""
        if client in self._clients:
            self._clients[client] = self._clients.pop(client)

    def remove(self, client: Client) -> None:
        self._clients.pop(client, None)
        self.set_input(client, 0)

    def set_input(self, client: Client, size: int) -> None:
        """Note how many bytes of input a connection holds. This may refuse anybody's input."""
        if size <= limits.SMALL_INPUT_BYTES:
            self.shared_bytes -= self._large_inputs.pop(client, 0)
            return
        self.shared_bytes += size - self._large_inputs.get(client, 0)
        self._large_inputs[client] = size
        while self.shared_bytes > limits.SHARED_INPUT_BYTES:
            oldest = next((other for other in self._large_inputs if not other.input_accepted), None)
            if oldest is None:
                return
            self.shared_bytes -= self._large_inputs.pop(oldest)
            oldest.refuse_input()
