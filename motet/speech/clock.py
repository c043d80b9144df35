"""Follows how much audio a listener has left to play. Times are `time.monotonic()`."""


class PlaybackClock:
    """Models a player that starts with the first audio, and has no buffer of its own.

    This is the front end's only clock. It sets the engine's deadlines, orders the encoding, and
    counts underruns.
    """

    def __init__(self) -> None:
        self.seconds_sent = 0.0
        self.underran = False
        """The listener has run dry while it was the server's turn to send."""
        self.runs_dry_at: float | None = None
        """When all the audio that was sent will have been played. It is None before playback."""

    def is_playing(self, now: float) -> bool:
        return self.runs_dry_at is not None and self.runs_dry_at > now

    def advance(self, seconds: float, now: float) -> None:
        """Note that this much audio is being sent."""
        if self.runs_dry_at is not None and now > self.runs_dry_at:
            self.underran = True
        self.runs_dry_at = max(self.runs_dry_at or now, now) + seconds
        self.seconds_sent += seconds

    def excuse_gap(self, now: float) -> None:
        """Note that the client was late with text or slow to read, so a gap now is no underrun."""
        if not self.is_playing(now):
            self.runs_dry_at = None

    def start_at(self, time: float, now: float) -> None:
        """Note that the listener is busy with other audio, and plays this only from `time` on."""
        start = max(time, now)
        self.runs_dry_at = start + self.seconds_sent if start > now or self.seconds_sent else None
