"""Keeps the speaker that a model invents when it is given no voice."""

import math
from collections.abc import Hashable

from motet.errors import RequestError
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
        self._lost: set[int] = set()
        """These tagged speakers have been heard, and no later generation can repeat them."""
        self._lost_for: Hashable = None

    def anchor(self, asked: Hashable) -> EncodedClip | None:
        return self._anchor if asked == self._asked else None

    def offer(self, codes: Ids, frame_seconds: float, asked: Hashable) -> None:
        is_long_enough = len(codes) * frame_seconds >= SHORTEST_ANCHOR_SECONDS
        if is_long_enough and self.anchor(asked) is None:
            self._anchor, self._asked = EncodedClip(codes), asked

    def introduce(self, numbers: set[int], will_be_anchored: bool, asked: Hashable) -> None:
        """Note the tagged speakers that a generation invents, and refuse to invent one twice."""
        if asked != self._lost_for:
            self._lost, self._lost_for = set(), asked
        if again := numbers & self._lost:
            message = (
                f"Speaker {min(again)} has no clip, and would change in a second generation. Give "
                "each speaker a clip, or send the dialogue as one text that fits the context."
            )
            raise RequestError("voice_required", message, "references")
        if not will_be_anchored:
            self._lost |= numbers
