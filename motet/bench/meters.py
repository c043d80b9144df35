"""Measures how much audio a stream has delivered, from its frame headers.

Nothing is decoded, because decoding would take the cores that the server under test needs.
"""

import io
import struct
import wave
from abc import ABC, abstractmethod
from functools import cache

import numpy as np

AUDIBLE_DBFS = -45.0
MP3_PRIMING = 1105
"""This many samples come before the first real one: 576 from LAME, and 529 from a decoder."""
AAC_PRIMING = 1024
"""FFmpeg's encoder puts this many samples before the first real one. ADTS does not say so."""

_AUDIBLE_POWER = (32768 * 10 ** (AUDIBLE_DBFS / 20)) ** 2
_BLOCKS_A_SECOND = 100  # Sound is two loud windows of two blocks each, one block apart.
_LONGEST_WAV_HEADER = 65_536


class WrongFormatError(Exception):
    """The bytes are not in the format that was asked for."""


class Meter(ABC):
    """Feed it one stream's bytes, cut anywhere. The first `discard` seconds are not counted."""

    def __init__(self, discard: float, rate: int, channels: int = 1) -> None:
        self.samples = 0
        """How many samples have arrived in whole frames, including priming and discarded ones."""
        self.onset: float | None = 0.0
        """The position of the first sound, in seconds. Only in PCM can silence be seen."""
        self._discard = discard
        self._rate = rate
        self._channels = channels
        self._priming = 0
        self._unread = b""

    @property
    def seconds(self) -> float:
        """The length of the real audio so far."""
        skipped = self._priming + round(self._discard * self._rate)
        return max(self.samples - skipped, 0) / self._rate

    def feed(self, data: bytes) -> None:
        """Count more bytes of the stream. Raises `WrongFormatError`."""
        data = self._unread + data
        self._unread = data[self._read(data) :]

    @abstractmethod
    def _read(self, data: bytes) -> int:
        """Count the whole frames at the start of `data`, and return their length in bytes."""


class G711Meter(Meter):
    """Mu-law and A-law have one byte for each sample."""

    def _read(self, data: bytes) -> int:
        self.samples += len(data)
        return len(data)


class PcmMeter(Meter):
    """Reads 16-bit samples, with or without a WAV header, and finds the first sound in them."""

    def __init__(self, discard: float, rate: int, channels: int = 1) -> None:
        super().__init__(discard, rate, channels)
        self.onset = None
        self._past_header = False
        self._bytes = 0
        self._unjudged = b""  # the latest samples, which may yet turn out to begin the first sound

    def count(self, size: int) -> None:
        """Add `size` bytes of samples. Once `onset` is known, their values do not matter."""
        self._bytes += size
        self.samples = self._bytes // (2 * self._channels)

    def _read(self, data: bytes) -> int:
        start = 0 if self._past_header else self._header_size(data)
        if start is None:
            return 0
        self._past_header = True
        to_discard = round(self._discard * self._rate) * 2 * self._channels - self._bytes
        self.count(len(data) - start)
        if self.onset is None:
            self._find_onset(self._unjudged + data[start + max(to_discard, 0) :])
        return len(data)

    def _header_size(self, data: bytes) -> int | None:
        """Return the size of the WAV header: 0 if there is none, or None if it is incomplete."""
        if not b"RIFF".startswith(data[:4]):
            return 0
        file = io.BytesIO(b"RIFF\xff\xff\xff\xff" + data[8:])  # A stream's size means nothing.
        try:
            with wave.open(file) as header:
                self._channels, width, self._rate = header.getparams()[:3]
        except (EOFError, wave.Error) as error:
            if len(data) > _LONGEST_WAV_HEADER:
                raise WrongFormatError(str(error)) from error
            return None
        if width != 2:
            raise WrongFormatError(f"{8 * width}-bit WAV")
        return file.tell()

    def _find_onset(self, pcm: bytes) -> None:
        """Look for the first sound in `pcm`, which ends with the latest byte."""
        block = self._rate // _BLOCKS_A_SECOND * self._channels
        blocks = len(pcm) // (2 * block)
        if blocks < 3:
            self._unjudged = pcm
            return
        samples = np.frombuffer(pcm, "<i2", blocks * block).astype(np.float32).reshape(blocks, -1)
        energy = np.vecdot(samples, samples)
        loud = energy[:-1] + energy[1:] >= 2 * block * _AUDIBLE_POWER
        (onsets,) = np.nonzero(loud[:-1] & loud[1:])
        if len(onsets) == 0:
            self._unjudged = pcm[(blocks - 2) * 2 * block :]
            return
        sounding = (len(pcm) // 2 - int(onsets[0]) * block) / (self._channels * self._rate)
        self.onset, self._unjudged = self.seconds - sounding, b""


class Mp3Meter(Meter):
    def _read(self, data: bytes) -> int:
        self._priming = MP3_PRIMING
        position = 0
        if data.startswith(b"ID3"):  # a tag, whose size has 7 bits in each of 4 bytes
            position = 10 + sum(byte << 7 * (3 - n) for n, byte in enumerate(data[6:10]))
            if position > len(data):
                return 0
        while position + 3 <= len(data):
            size, samples, self._rate = _mp3_frame(data[position : position + 3])
            if position + size > len(data):
                break
            if self.samples or not _is_xing_frame(data[position : position + size]):
                self.samples += samples
            position += size
        return position


@cache
def _mp3_frame(header: bytes) -> tuple[int, int, int]:
    """Return the bytes, the samples and the sample rate of a layer III frame."""
    version, bit_rate_index, rate_index = header[1] >> 3 & 3, header[2] >> 4, header[2] >> 2 & 3
    is_layer_3 = header[0] == 0xFF and header[1] & 0xE6 == 0xE2
    if not is_layer_3 or version == 1 or bit_rate_index in (0, 15) or rate_index == 3:
        raise WrongFormatError(f"{header.hex()} does not begin an MP3 frame")
    if version == 3:  # MPEG-1
        samples, kilobits = 1152, (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
    else:  # MPEG-2 halves the sample rate, and MPEG-2.5 halves it again
        samples, kilobits = 576, (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
    rate = (44_100, 48_000, 32_000)[rate_index] // {3: 1, 2: 2, 0: 4}[version]
    padding = header[2] >> 1 & 1
    return samples * 125 * kilobits[bit_rate_index - 1] // rate + padding, samples, rate


def _is_xing_frame(frame: bytes) -> bool:
    """A file may open with a frame that describes it and has no audio."""
    return any(frame[start : start + 4] in (b"Xing", b"Info") for start in (13, 21, 36))


class AdtsMeter(Meter):
    _RATES = (96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000)

    def _read(self, data: bytes) -> int:
        self._priming = AAC_PRIMING
        position = 0
        while position + 7 <= len(data):
            header = int.from_bytes(data[position : position + 7])
            rate_index, size, blocks = header >> 34 & 15, header >> 13 & 0x1FFF, (header & 3) + 1
            if header >> 44 != 0xFFF or size < 7 or rate_index >= len(self._RATES):
                raise WrongFormatError(f"{header:014x} does not begin an ADTS frame")
            if position + size > len(data):
                break
            self._rate = self._RATES[rate_index]
            self.samples += 1024 * blocks
            position += size
        return position


class OggOpusMeter(Meter):
    """Each page states how many samples, at 48 kHz, the stream has by the end of that page."""

    _PAGE = struct.Struct("<4s2xq12xB")  # the mark, the granule position, the number of segments

    def _read(self, data: bytes) -> int:
        self._rate = 48_000
        position = 0
        while (table := position + self._PAGE.size) <= len(data):
            mark, granule_position, segments = self._PAGE.unpack_from(data, position)
            if mark != b"OggS":
                raise WrongFormatError(f"{mark.hex()} does not begin an Ogg page")
            body = table + segments
            end = body + sum(data[table:body])
            if end > len(data):
                break
            if granule_position > 0:
                self.samples = granule_position
            elif data.startswith(b"OpusHead", body):
                self._priming = int.from_bytes(data[body + 10 : body + 12], "little")
            position = end
        return position


class FlacMeter(Meter):
    """A FLAC frame does not state its size, so it is counted when its header arrives.

    The sync code also occurs inside frames. A header is known by its checksum and its number.
    """

    _STREAM_INFO_END = 42
    _LONGEST_HEADER = 16

    def __init__(self, discard: float, rate: int, channels: int = 1) -> None:
        super().__init__(discard, rate, channels)
        self._frames: int | None = None  # None until the stream's own header has been read

    def _read(self, data: bytes) -> int:
        position = 0
        if self._frames is None:
            if not b"fLaC".startswith(data[:4]):
                raise WrongFormatError(f"{data[:4].hex()} does not begin a FLAC stream")
            if len(data) < self._STREAM_INFO_END:
                return 0
            self._rate = int.from_bytes(data[18:21]) >> 4
            self._frames, position = 0, self._STREAM_INFO_END
        while (start := data.find(b"\xff\xf8", position)) >= 0:
            try:
                samples = _flac_frame(data[start : start + self._LONGEST_HEADER], self._frames)
            except IndexError:  # the rest of the header is yet to come
                return start
            if samples:
                self.samples += samples
                self._frames += 1
            position = start + 2
        return max(position, len(data) - 1)  # The last byte may be half of a sync code.


def _flac_frame(header: bytes, number: int) -> int:
    """Return the samples of frame `number`, or 0 if `header` does not begin that frame."""
    coded_number = chr(number).encode(errors="surrogatepass")  # FLAC writes it as UTF-8 would
    size_code, rate_code = divmod(header[2], 16)
    size_start = 4 + len(coded_number)
    size_end = size_start + {6: 1, 7: 2}.get(size_code, 0)
    end = size_end + {12: 1, 13: 2, 14: 2}.get(rate_code, 0)
    checksum = header[end]
    if size_code == 0 or header[4:size_start] != coded_number or _crc8(header[:end]) != checksum:
        return 0
    if size_end > size_start:
        return int.from_bytes(header[size_start:size_end]) + 1
    return 192 if size_code == 1 else 144 << size_code if size_code <= 5 else 1 << size_code


@cache
def _crc8(data: bytes) -> int:
    crc = 0
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc << 1 ^ (0x107 if crc & 0x80 else 0)
    return crc


METERS: dict[str, type[Meter]] = {
    "pcm": PcmMeter,
    "wav": PcmMeter,
    "mulaw": G711Meter,
    "alaw": G711Meter,
    "mp3": Mp3Meter,
    "aac": AdtsMeter,
    "opus": OggOpusMeter,
    "flac": FlacMeter,
}
