"""Keeps the speaker that a model invents when it is given no voice."""

import math
from collections.abc import Hashable

from motet.models.prompt import Capabilities, EncodedClip, Ids

SHORTEST_ANCHOR_SECONDS, LONGEST_ANCHOR_SECONDS = 1.0, 15.0


def anchor_frames(capabilities: Capabilities, context: int) -> int:
    """Return the most frames in an anchor. It must leave most of the context to the speech."""
    longest = min(round(LONGEST_ANCHOR_SECONDS / capabilities.frame_seconds), context // 4)
    return max(longest, math.ceil(SHORTEST_ANCHOR_SECONDS / capabilities.frame_seconds))


class InventedSpeaker:
    """The first generation that is long enough becomes the anchor, which all later ones clone.

    A socket keeps one for all its requests. `asked` holds the checkpoint and the instructions,
    since a change in either means another speaker.
    """

    def __init__(self) -> None:
        self._anchor: EncodedClip | None = None
        self._asked: Hashable = None

    def anchor(self, asked: Hashable) -> EncodedClip | None:
        return self._anchor if asked == self._asked else None

    def offer(self, codes: Ids, frame_seconds: float, asked: Hashable) -> None:
        is_long_enough = len(codes) * frame_seconds >= SHORTEST_ANCHOR_SECONDS
        if is_long_enough and self.anchor(asked) is None:
            self._anchor, self._asked = EncodedClip(codes), asked
