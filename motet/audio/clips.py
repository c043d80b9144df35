"""Decodes a reference clip, in whatever form people have it, into mono samples for a model.

A file's size says little about its cost: 75 kB of FLAC can hold 20 million samples. A clip is
therefore mixed and resampled block by block, and only the result is kept.
"""

import asyncio
import base64
import hashlib
import io
import itertools
import os
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cache
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from motet.audio.silence import THRESHOLD_DBFS, WINDOW_SECONDS, loud_windows
from motet.errors import RequestError, invalid
from motet.models.prompt import Samples

if TYPE_CHECKING:
    import av

MAX_CLIP_BYTES = 10 << 20
MIN_CLIP_SECONDS, MAX_CLIP_SECONDS = 1.0, 30.0
MAX_RATE = 768_000
MIN_LEVEL_DBFS = -40.0
"""A quieter clip is amplified to this RMS level. Its clone would be taken for silence."""

DECODING_THREADS = 2
MAX_WAITING_CLIPS = 256
MAX_WAITING_BYTES = 128 << 20

_CODEC_PADDING_SECONDS = 0.15  # what a lossy encoder may add to a clip of exactly the limit
_BLOCK_SAMPLES = 1 << 16  # of all channels together
_MAX_DAMAGED_SHARE = 0.1  # of a file's packets
_MIN_BASE64_LENGTH = 256  # no clip is this small, but a path can consist of the same characters
# Self-contained files only: FFmpeg also reads playlists, which name other files and addresses.
_CONTAINERS = "mov,matroska,ogg,mp3,aac,wav,flac,caf,aiff,amr,asf"

_Block: TypeAlias = tuple[Samples, int]  # samples [frames, channels], and their rate


class _Unreadable(Exception):
    """This decoder cannot read the file, though another may."""


def digest(clip: bytes) -> str:
    return hashlib.sha256(clip).hexdigest()


def from_base64(text: str) -> bytes:
    """Return the file in a `ref_audio` field: base64, with or without a data URI's header."""
    header, _, payload = text.partition(",")
    if header[:5].lower() == "data:" and header[-7:].lower() == ";base64":
        refusal = _refuse("is not valid base64. Send the file as base64 or a data URI", "ref_audio")
    else:
        why = "send the file as base64 or as a data URI. No URL is fetched, and no path is opened"
        payload, refusal = text, invalid("ref_audio", why)
        if len(text) < _MIN_BASE64_LENGTH:
            raise refusal
    try:
        return base64.b64decode(payload.encode().translate(None, b" \t\r\n"), validate=True)
    except ValueError:
        raise refusal from None


def load(clip: bytes, rate: int, field: str, shortest: float = MIN_CLIP_SECONDS) -> Samples:
    """Decode a clip to mono at `rate`. It blocks. An error has `field` as its `param`."""
    if len(clip) > MAX_CLIP_BYTES:
        raise _refuse(f"is larger than {MAX_CLIP_BYTES >> 20} MiB. Shorten or compress it", field)
    for read in (_read_with_soundfile, _read_with_pyav):
        try:
            with closing(read(clip)) as blocks, np.errstate(all="ignore"):
                samples = _choose_mix(_resample(_within_limits(blocks, field), rate))
            return _set_level(samples, rate, field, shortest)
        except _Unreadable:
            continue
    raise _refuse("cannot be decoded. Use WAV, FLAC, MP3, Ogg, M4A or WebM", field)


async def load_async(
    clip: bytes, rate: int, field: str, shortest: float = MIN_CLIP_SECONDS
) -> Samples:
    """Run `load` in one of a few threads. Raises `overloaded` when too many clips are waiting."""
    return await asyncio.wrap_future(_queue_of(os.getpid()).submit(clip, rate, field, shortest))


class _DecodingQueue:
    """Bounds the memory and the cores that clips can take, however many requests bring one."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(DECODING_THREADS, "motet-clip")
        self._sizes: dict[Future[Samples], int] = {}

    def submit(self, clip: bytes, rate: int, field: str, shortest: float) -> Future[Samples]:
        sizes = list(self._sizes.values())
        if len(sizes) >= MAX_WAITING_CLIPS or sum(sizes) >= MAX_WAITING_BYTES:
            message = "Too many clips are waiting to be decoded. Try again shortly."
            raise RequestError("overloaded", message)
        future = self._threads.submit(load, clip, rate, field, shortest)
        self._sizes[future] = len(clip)
        future.add_done_callback(self._sizes.pop)
        return future


@cache
def _queue_of(process_id: int) -> _DecodingQueue:
    """Return the process's own queue. Each needs one, because threads do not survive a fork."""
    return _DecodingQueue()


def _within_limits(blocks: Iterable[_Block], field: str) -> Iterator[_Block]:
    """Stop as soon as the clip is too long, since a small file can decode to hours."""
    seconds = 0.0
    for block, rate in blocks:
        if not 0 < rate <= MAX_RATE:
            raise _refuse(f"has a sample rate above {MAX_RATE:,} Hz. Resample it", field)
        seconds += len(block) / rate
        if seconds > MAX_CLIP_SECONDS + _CODEC_PADDING_SECONDS:
            raise _refuse(f"is longer than {MAX_CLIP_SECONDS:.0f} s. Cut it at a pause", field)
        yield block, rate


def _resample(blocks: Iterable[_Block], rate: int) -> Iterator[Samples]:
    """Yield both mixes of each block at `rate`. Files that were joined can differ in their rate."""
    for own_rate, run in itertools.groupby(blocks, key=lambda block: block[1]):
        mixes = (_mix_both_ways(block) for block, _ in run)
        if own_rate == rate:
            yield from mixes
            continue
        import soxr

        resampler = soxr.ResampleStream(own_rate, rate, num_channels=2, quality="HQ")
        yield from map(resampler.resample_chunk, mixes)
        yield resampler.resample_chunk(np.zeros((0, 2), np.float32), last=True)


def _mix_both_ways(block: Samples) -> Samples:
    """Average the channels as they are, and again with every second channel inverted."""
    channels = block.shape[1]
    weights = np.full((channels, 2), 1 / channels, np.float32)
    weights[1::2, 1] *= -1
    mixes: Samples = np.dot(block, weights)  # [frames, 2]
    return mixes


def _choose_mix(blocks: Iterable[Samples]) -> Samples:
    """Take the plain mix, unless the channels cancel in it, as those of a miswired cable do."""
    kept = [block for block in blocks if len(block)]
    if not kept:
        raise _Unreadable
    plain, inverted = (np.concatenate([block[:, mix] for block in kept]) for mix in (0, 1))
    return inverted if inverted.std() > 2 * plain.std() else plain


def _set_level(samples: Samples, rate: int, field: str, shortest: float) -> Samples:
    """Refuse a clip that holds too little sound, and scale one that is far too loud or quiet."""
    if len(samples) < shortest * rate:
        raise _refuse(f"is shorter than {shortest:g} s. Use a longer recording", field)
    peak = np.abs(samples).max()
    if not np.isfinite(peak):
        raise _refuse("holds samples that are not numbers. Export it again", field)
    if peak > 2:  # floats on an integer scale
        samples = samples / peak
    sound = samples - samples.mean()
    if not len(loud_windows(sound, round(rate * WINDOW_SECONDS))):
        raise _refuse(f"is silent: it never rises above {THRESHOLD_DBFS:.0f} dBFS", field)
    gain = min(10 ** (MIN_LEVEL_DBFS / 20) / sound.std(), 1 / np.abs(sound).max())
    return sound * np.float32(gain) if gain > 1 else samples


def _read_with_soundfile(clip: bytes) -> Generator[_Block]:
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(clip)) as file:
            if file.format == "MP3":  # it guesses the length of one with no header, and stops there
                raise _Unreadable
            frames = _BLOCK_SAMPLES // file.channels
            while len(block := file.read(frames, dtype="float32", always_2d=True)):
                yield block, file.samplerate
    except soundfile.SoundFileError:
        raise _Unreadable from None


def _read_with_pyav(clip: bytes) -> Generator[_Block]:
    import av

    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    try:
        with av.open(io.BytesIO(clip), "r", options=options, metadata_errors="ignore") as file:
            if not file.streams.audio:
                raise _Unreadable
            frames = _decode_packets(file.demux(file.streams.audio[0]))
            for _, run in itertools.groupby(frames, key=_shape_of):
                converter = av.AudioResampler(format="flt")  # it takes frames of only one shape
                for frame in itertools.chain(run, [None]):
                    for block in converter.resample(frame):
                        samples = block.to_ndarray().astype(np.float32, copy=False)
                        yield samples.reshape(block.samples, -1), block.sample_rate
    except (av.FFmpegError, ValueError):
        raise _Unreadable from None


def _decode_packets(packets: Iterable["av.Packet[av.AudioStream]"]) -> Iterator["av.AudioFrame"]:
    """Skip a few bad packets, as players do: padding, a tag between joined files, or damage."""
    import av

    total = damaged = 0
    for packet in packets:
        total += 1
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            damaged += 1
    if damaged > _MAX_DAMAGED_SHARE * total:
        raise _Unreadable


def _shape_of(frame: "av.AudioFrame") -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _refuse(why: str, field: str) -> RequestError:
    return RequestError("invalid_audio", f"The clip {why}.", field)
