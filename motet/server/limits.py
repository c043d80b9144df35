"""What the server takes from a client, and how long it waits for one."""

MAX_BODY_BYTES = 16 << 20
"""A request's body, or one message on a socket."""
MAX_HEAD_BYTES = 1 << 20
MAX_JSON_VALUES = 50_000
STALL_SECONDS = 60.0
"""A client that takes or gives no byte for this long is dropped."""
DRAIN_SECONDS = 25.0
"""What accepted work gets to finish in, after SIGTERM."""
