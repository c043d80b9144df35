"""Keeps the speaker that a model invents when it is given no voice."""

import math

from motet.models.prompt import Capabilities, EncodedClip, Ids

SHORTEST_ANCHOR_SECONDS, LONGEST_ANCHOR_SECONDS = 1.0, 15.0


def anchor_frames(capabilities: Capabilities, context: int) -> int:
    """Return the most frames in an anchor. It must leave most of the context to the speech."""
    longest = min(round(LONGEST_ANCHOR_SECONDS / capabilities.frame_seconds), context // 4)
    return max(longest, math.ceil(SHORTEST_ANCHOR_SECONDS / capabilities.frame_seconds))


class InventedSpeaker:
    """The first generation that is long enough becomes the anchor, which all later ones clone.

    A socket keeps one for all its requests. Other instructions ask for another speaker.
    """

    def __init__(self) -> None:
        self._anchor: EncodedClip | None = None
        self._instructions: str | None = None

    def anchor(self, instructions: str | None) -> EncodedClip | None:
        return self._anchor if instructions == self._instructions else None

    def offer(self, codes: Ids, frame_seconds: float, instructions: str | None) -> None:
        is_long_enough = len(codes) * frame_seconds >= SHORTEST_ANCHOR_SECONDS
        if is_long_enough and self.anchor(instructions) is None:
            self._anchor, self._instructions = EncodedClip(codes), instructions
