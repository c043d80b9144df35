"""Finds when each word is spoken, from the audio and the spelling alone. It needs no model.

The audio is cut into frames, and each frame gets a score for each sound class and for a pause. A
semi-Markov Viterbi search then gives every sound of the text its run of frames. It weighs how well
the frames fit the sound against how likely the run's length is. A pause may stand between any two
words.

All times in the search are frame boundaries: time `t` is where frame `t` begins.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from motet.audio.letters import BAND_EDGES_HZ, CLASS_LEVELS, ends_phrase, sounds_of

Floats: TypeAlias = NDArray[np.float32]

FRAME_SECONDS = 0.02
_FFT_FRAMES = 50
"""Frames are transformed in blocks that fit the CPU's cache."""

_BAND_RANGE_DB = 50.0
"""A band's level is never taken to be further than this below its loud frames."""
_SPEECH_RANGE_DB = 30.0
"""A frame that is further than this below the loud frames is quiet."""
_NOISE_MARGIN_DB, _LEAST_SPEECH_RANGE_DB = 4.0, 10.0
"""In noise, the threshold of quiet rises to this margin above the noise, but leaves this range."""
_SILENCE_DB = -10.0
"""No frame below this level is speech. Samples count from -32768 to 32767, so it is silence."""
_WORST_FRAME_SCORE = -6.0
_CLASS_SCORE_SCALE = 0.25
"""Neighbouring frames are far from independent, so each one counts for less than its likelihood."""
_PAUSE_SCORE_PER_DB, _BEST_PAUSE_SCORE = 0.3, 1.5
_PAUSE_FRAMES = 5
"""A shorter quiet run, such as the closure of a `t`, counts as speech."""

_MAX_SOUND_FRAMES = 40
_SKIP_COST = 4.0
"""The cost of giving a sound no frame at all, as a silent letter needs."""
_PAUSE_COST = 2.5
"""The cost of a pause where no punctuation invites one."""
_REACH_FRAMES = 150
"""A word is sought this far on either side of where an even pace would put it."""

# When the audio stops before the text does, the pace cannot be taken from the audio's length.
_USUAL_FRAMES_PER_WEIGHT = 3.15
_FASTEST_PACE = 1.8
"""Speech is taken to be at most this many times faster than usual."""
_REWARD_PER_SOUND = 0.5
"""Every sound adds costs, so without a reward the search would stop early in the text."""

_BANDS = np.arange(len(BAND_EDGES_HZ) - 1)
_PRECISION = np.linalg.inv(0.7 * 0.7 ** np.abs(_BANDS[:, None] - _BANDS)).astype(np.float32)
_CLASS_SLOPES = CLASS_LEVELS @ _PRECISION  # [class, band]
_CLASS_OFFSETS = -0.5 * np.vecdot(_CLASS_SLOPES, CLASS_LEVELS)[:, None]  # [class, 1]
_LOG_LENGTHS = np.log(np.arange(_MAX_SOUND_FRAMES, -1, -1, dtype=np.float32) + 1)


class Span(NamedTuple):
    """Seconds from the start of the audio."""

    start: float
    end: float


def align(pcm: bytes, rate: int, words: Sequence[str], *, complete: bool = True) -> list[Span]:
    """Return the span of each of `words` in 16-bit mono `pcm`. The spans never overlap.

    Pass `complete=False` if the audio may stop before the text does. The list then ends with the
    last word that the audio reaches.
    """
    size = round(rate * FRAME_SECONDS)
    count = len(pcm) // 2 // size
    if not count or not words:
        return [Span(0.0, 0.0)] * len(words) if complete else []
    frames = np.frombuffer(pcm, np.int16, count * size).reshape(count, size)
    edges = _Search(_score_frames(frames, rate), words, complete).run()
    return [Span(start * size / rate, end * size / rate) for start, end in edges]


@dataclass(frozen=True, slots=True)
class _FrameScores:
    """Running sums over the frames, so that the score of a run of frames is one subtraction."""

    classes: Floats  # [class, time]
    pause: Floats  # [time]
    speech: Floats  # [time]
    """The number of frames that are not in a pause."""


def _score_frames(frames: NDArray[np.int16], rate: int) -> _FrameScores:
    decibels = 10 * np.log10(_band_powers(frames, rate) + 1e-3)
    ordered = np.sort(decibels)
    loud, noise = ordered[:, len(frames) * 95 // 100], float(ordered[-1, len(frames) * 2 // 100])
    bands = np.maximum(decibels[:-1], loud[:-1, None] - _BAND_RANGE_DB)
    level, loud_level = decibels[-1], float(loud[-1])

    above_noise = min(noise + _NOISE_MARGIN_DB, loud_level - _LEAST_SPEECH_RANGE_DB)
    threshold = max(loud_level - _SPEECH_RANGE_DB, above_noise, _SILENCE_DB)
    sounding = level > threshold
    pause = np.clip(
        _PAUSE_SCORE_PER_DB * (threshold - level), _WORST_FRAME_SCORE, _BEST_PAUSE_SCORE
    )

    spoken = bands[:, sounding] if sounding.any() else bands
    standard = (bands - spoken.mean(1, keepdims=True)) / (spoken.std(1, keepdims=True) + 1e-3)
    # This is the Gaussian log-likelihood, less the term that is the same for all classes.
    classes = _CLASS_SLOPES @ standard + _CLASS_OFFSETS
    classes = np.maximum(classes - classes.max(0), _WORST_FRAME_SCORE)
    classes = _CLASS_SCORE_SCALE * (classes - classes.mean(0))
    return _FrameScores(*map(_running_sum, (classes, pause, _speech_frames(sounding))))


def _band_powers(frames: NDArray[np.int16], rate: int) -> Floats:
    """Return the power of each frame in each band, and in a last row the sum of the bands."""
    window, edges = _window_and_edges(frames.shape[1], rate)
    powers = np.empty((len(edges), len(frames)), np.float32)
    for first in range(0, len(frames), _FFT_FRAMES):
        block = slice(first, first + _FFT_FRAMES)
        parts = np.fft.rfft(frames[block] * window, norm="forward").view(np.float32)
        powers[:-1, block] = np.add.reduceat(np.square(parts[:, : edges[-1]]), edges[:-1], 1).T
    powers[-1] = powers[:-1].sum(0)
    return powers


@cache
def _window_and_edges(size: int, rate: int) -> tuple[Floats, NDArray[np.intp]]:
    """Return the window and the bands' edges. In a spectrum, real and imaginary parts alternate."""
    edges = 2 * np.fft.rfftfreq(size, 1 / rate).searchsorted(BAND_EDGES_HZ)
    return np.hanning(size).astype(np.float32), edges


def _speech_frames(sounding: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Add to the sounding frames the short quiet runs between them."""
    index = np.arange(len(sounding))
    before = np.maximum.accumulate(np.where(sounding, index, -_PAUSE_FRAMES - 1))
    after = np.minimum.accumulate(np.where(sounding, index, len(index) + _PAUSE_FRAMES)[::-1])[::-1]
    speech: NDArray[np.bool_] = after - before <= _PAUSE_FRAMES
    return speech


def _running_sum(values: NDArray[np.generic]) -> Floats:
    sums: Floats = np.zeros((*values.shape[:-1], values.shape[-1] + 1), np.float32)
    np.cumsum(values, -1, out=sums[..., 1:])
    return sums


@dataclass(frozen=True, slots=True)
class _Step:
    """What the search knew at one word, kept so that the best path can be traced back."""

    sounds: range
    first_time: int
    """The word was sought from this time on. The arrays below start here."""
    entries: Floats  # [sound, padding + time]
    """The best score of starting each sound at each time, less its class's running sum there."""
    scores: Floats  # [time]
    """The best score of ending the word at each time."""
    pause_cost: float
    """The cost of a pause after the word."""


class _Search:
    """Finds the best path. Calls to numpy take most of the time, so a sound makes only four."""

    def __init__(self, frames: _FrameScores, words: Sequence[str], complete: bool) -> None:
        self._frames = frames
        self._words = words
        self._complete = complete
        self._end = len(frames.pause) - 1

        spelled = [sounds_of(word) for word in words]
        sounds = [sound for word in spelled for sound in word]
        self._classes = [sound.sound_class for sound in sounds]
        weights = np.array([sound.weight for sound in sounds], np.float32)
        spreads = np.array([sound.spread for sound in sounds], np.float32)
        speech = float(frames.speech[-1])
        pace = speech / max(float(weights.sum()), 1e-3) if complete else _USUAL_FRAMES_PER_WEIGHT
        lengths = weights * pace
        self._length_costs = _length_costs(lengths, spreads)

        # Each of these has an entry for the start of each word, and one for the end of the text.
        first_sounds = np.cumsum([0, *map(len, spelled)])
        expected = _running_sum(lengths)[first_sounds]  # in frames of speech
        leeway = 1.0 if complete else _FASTEST_PACE
        earliest, latest = expected / leeway - _REACH_FRAMES, expected * leeway + _REACH_FRAMES
        self._first_sounds: list[int] = first_sounds.tolist()
        self._earliest: list[int] = frames.speech.searchsorted(earliest).tolist()
        self._latest: list[int] = frames.speech.searchsorted(latest, "right").tolist()
        self._reachable = len(words) if complete else int((expected[:-1] < leeway * speech).sum())

    def run(self) -> list[tuple[int, int]]:
        """Return the first and the last time of each word that the audio reaches."""
        steps: list[_Step] = []
        for index in range(self._reachable):
            steps.append(self._advance(index, steps[-1] if steps else None))
        if not steps:
            return []
        if self._complete:
            return self._trace(steps, None)
        index, sounds = self._last_reached(steps)
        return self._trace(steps[: index + 1], sounds)

    def _advance(self, index: int, previous: _Step | None) -> _Step:
        """Extend every path by one word."""
        first, stop = self._earliest[index], self._latest[index + 1]
        sounds = range(*self._first_sounds[index : index + 2])
        if previous is None:
            scores = self._frames.pause[first:stop]
        else:
            scores = self._with_pause(previous, stop)[first - previous.first_time :]

        width = stop - first
        entries = np.full((len(sounds), _MAX_SOUND_FRAMES + width), -np.inf, np.float32)
        # starts[sound, i, t] is the entry that lies `_MAX_SOUND_FRAMES - i` frames before time t.
        shape = (len(sounds), _MAX_SOUND_FRAMES + 1, width)
        starts: Floats = np.ndarray(shape, np.float32, entries, 0, (entries.strides[0], 4, 4))
        for row, sound in enumerate(sounds):
            sums = self._frames.classes[self._classes[sound], first:stop]
            costs = self._length_costs[sound]
            np.subtract(scores, sums, out=entries[row, _MAX_SOUND_FRAMES:])
            scores = np.maximum.reduce(starts[row, -len(costs) :] - costs) + sums
        free = ends_phrase(self._words[index]) or index == len(self._words) - 1
        return _Step(sounds, first, entries, scores, 0.0 if free else _PAUSE_COST)

    def _with_pause(self, step: _Step, stop: int) -> Floats:
        """Score each time before `stop` as the end of the word, or of a pause that follows it."""
        pause = self._frames.pause[step.first_time : stop]
        scores = np.full(len(pause), -np.inf, np.float32)
        scores[: len(step.scores)] = step.scores
        paused = np.maximum.accumulate(scores - pause) + (pause - step.pause_cost)
        np.maximum(scores, paused, out=scores)
        return scores

    def _last_reached(self, steps: list[_Step]) -> tuple[int, int | None]:
        """Return the word in which the audio stops, and how many of its sounds were spoken.

        That number is None if the whole word was spoken.
        """
        endings: dict[tuple[int, int | None], float] = {}
        for index, step in enumerate(steps):
            score = self._with_pause(step, self._end + 1)[-1]
            endings[index, None] = score + _REWARD_PER_SOUND * step.sounds.stop
            if step.first_time + len(step.scores) > self._end:
                for row, sound in enumerate(step.sounds[1:], 1):
                    score = step.entries[row, -1] + self._frames.classes[self._classes[sound], -1]
                    endings[index, row] = score + _REWARD_PER_SOUND * sound
        return max(endings, key=endings.__getitem__)

    def _trace(self, steps: list[_Step], last_sounds: int | None) -> list[tuple[int, int]]:
        """Follow the best path backwards from the end of the audio."""
        edges, time = [], self._end
        for step in reversed(steps):
            sounds, last_sounds, cut = step.sounds[:last_sounds], None, last_sounds is not None
            end = time if cut else self._word_end(step, time)
            time = end - step.first_time
            for row in reversed(range(len(sounds))):
                costs = self._length_costs[sounds[row]][:, 0]
                stop = _MAX_SOUND_FRAMES + time + 1
                choices = step.entries[row, stop - len(costs) : stop] - costs
                time -= len(costs) - 1 - int(choices.argmax())
            time += step.first_time
            edges.append((time, end))
        return edges[::-1]

    def _word_end(self, step: _Step, following: int) -> int:
        """Return when the word ended, given the time at which what follows it starts."""
        scores = step.scores[: following - step.first_time + 1]
        choices = scores - self._frames.pause[step.first_time : step.first_time + len(scores)]
        if step.first_time + len(scores) > following:
            choices[-1] += step.pause_cost  # this choice needs no pause
        return step.first_time + int(choices.argmax())


def _length_costs(lengths: Floats, spreads: Floats) -> list[Floats]:
    """For each sound, return a column with the cost of each length, from its longest down to 0."""
    costs = 0.5 * np.square((_LOG_LENGTHS - np.log(lengths + 1)[:, None]) / spreads[:, None])
    costs[:, -1] = _SKIP_COST
    longest = np.minimum(4 * lengths + 3, _MAX_SOUND_FRAMES).astype(int).tolist()
    return [row[-most - 1 :] for row, most in zip(costs[:, :, None], longest, strict=True)]
