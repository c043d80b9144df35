"""Derives the seed of every generation from the request's, so that one seed replays it all."""

import random

# Both are far from 1, so that requests with neighbouring seeds share no generation.
_SEGMENT_STRIDE = 0x9E3779B97F4A7C15
_RETRY_STRIDE = 0xD1B54A32D192ED03


def random_seed() -> int:
    return random.getrandbits(53)  # JavaScript can send this many bits back unchanged


def segment_seed(request_seed: int, index: int) -> int:
    return _int64(request_seed + index * _SEGMENT_STRIDE)


def retry_seed(failed_seed: int) -> int:
    return _int64(failed_seed + _RETRY_STRIDE)


def _int64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
