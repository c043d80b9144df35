"""Reads a reference clip, in whatever form people have it. Everything here blocks."""

import base64
import hashlib
import io
import itertools
from collections.abc import Generator
from contextlib import closing
from typing import TypeAlias

import numpy as np

from motet.audio.silence import THRESHOLD_DBFS, WINDOW_SECONDS, loud_windows
from motet.errors import RequestError, invalid
from motet.models.prompt import Samples

MAX_CLIP_BYTES = 10 << 20
MIN_CLIP_SECONDS, MAX_CLIP_SECONDS = 1.0, 30.0
MAX_RATE = 768_000

_CODEC_PADDING_SECONDS = 0.15  # what a lossy encoder may add to a clip of exactly the limit
# Self-contained files only: FFmpeg also reads playlists, which name other files and addresses.
_CONTAINERS = "mov,matroska,ogg,mp3,aac,wav,flac,caf,aiff,amr,asf"

_Blocks: TypeAlias = Generator[tuple[Samples, int]]  # mono samples, and their rate


class _Unreadable(Exception):
    """This decoder cannot read the file, though another may."""


def digest(clip: bytes) -> str:
    return hashlib.sha256(clip).hexdigest()


def from_data_uri(uri: str) -> bytes:
    header, _, payload = uri.partition(",")
    if not (header[:5].lower() == "data:" and header[-7:].lower() == ";base64"):
        why = "it must be a data URI (data:audio/wav;base64,...): no URL is fetched, no path opened"
        raise invalid("ref_audio", why)
    try:
        return base64.b64decode("".join(payload.split()), validate=True)
    except ValueError:
        raise _refuse("is not valid base64", "ref_audio") from None


def decode(clip: bytes, field: str) -> tuple[Samples, int]:
    """The clip's samples, mixed to mono, and their rate. Errors name `field`."""
    if len(clip) > MAX_CLIP_BYTES:
        raise _refuse(f"is larger than {MAX_CLIP_BYTES >> 20} MiB", field)
    for reader in (_read_with_soundfile, _read_with_pyav):
        try:
            samples, rate = _collect(reader(clip), field)
            break
        except _Unreadable:
            continue
    else:
        raise _refuse("cannot be decoded. Use WAV, FLAC, MP3, Ogg, M4A or WebM", field)
    if len(samples) < MIN_CLIP_SECONDS * rate:
        raise _refuse(f"is shorter than {MIN_CLIP_SECONDS:.0f} s", field)
    peak = np.abs(samples).max()
    if not np.isfinite(peak):
        raise _refuse("holds samples that are not numbers", field)
    if peak > 2:  # floats on an integer scale
        samples = samples / peak
    if not len(loud_windows(samples - samples.mean(), max(1, round(rate * WINDOW_SECONDS)))):
        raise _refuse(f"is silent: it never rises above {THRESHOLD_DBFS:.0f} dBFS", field)
    return samples, rate


def load(clip: bytes, rate: int, field: str) -> Samples:
    """The clip as a model of this sample rate takes it."""
    samples, own_rate = decode(clip, field)
    if own_rate != rate:
        import soxr

        samples = soxr.resample(samples, own_rate, rate, quality="HQ")
    return samples


def _collect(blocks: _Blocks, field: str) -> tuple[Samples, int]:
    """Stops at the limit, since a small file can decode to hours."""
    kept, length, rate = [], 0, 0
    with closing(blocks):
        for block, rate in blocks:
            kept.append(block)
            length += len(block)
            if not 0 < rate <= MAX_RATE:
                raise _refuse(f"has a sample rate above {MAX_RATE:,} Hz", field)
            if length > (MAX_CLIP_SECONDS + _CODEC_PADDING_SECONDS) * rate:
                why = f"is longer than {MAX_CLIP_SECONDS:.0f} s. Cut it at a pause"
                raise _refuse(why, field)
    if not kept:
        raise _Unreadable
    return np.concatenate(kept), rate


def _read_with_soundfile(clip: bytes) -> _Blocks:
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(clip)) as file:
            if file.format == "MP3":  # it guesses the length of one with no header, and stops there
                raise _Unreadable
            while len(block := file.read(1 << 15, dtype="float32", always_2d=True)):
                yield block.mean(axis=1), file.samplerate
    except soundfile.SoundFileError:
        raise _Unreadable from None


def _read_with_pyav(clip: bytes) -> _Blocks:
    import av

    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    planar = av.AudioResampler(format="fltp")
    try:
        with av.open(io.BytesIO(clip), "r", options=options, metadata_errors="ignore") as file:
            if not file.streams.audio:
                raise _Unreadable
            for frame in itertools.chain(file.decode(file.streams.audio[0]), [None]):
                for block in planar.resample(frame):
                    yield block.to_ndarray().mean(axis=0, dtype=np.float32), block.sample_rate
    except (av.FFmpegError, ValueError):
        raise _Unreadable from None


def _refuse(why: str, field: str) -> RequestError:
    return RequestError("invalid_audio", f"The clip in '{field}' {why}.", field)
