"""Measures what each codec setting costs, and what it does to speech.

    pip install pesq pystoi
    python -m benchmarks.encoders [--whisper]

`demo` speaks twenty sentences. Each is encoded in the chunks of a real stream, decoded, and
compared with the original. The cost is CPU time, with the encoder's set-up included.
"""

import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import soxr
from pesq import pesq
from pystoi import stoi

import motet
from motet.audio.encoder import Encoder
from motet.audio.ffmpeg import RECIPES
from motet.audio.formats import AudioSpec, Format
from tests.decoding import decode

RATE, SCORING_RATE, FRAME_BYTES = 24_000, 16_000, 3840
SETTINGS: list[tuple[Format, dict[str, str]]] = [
    ("mp3", {}),
    ("mp3", {"compression_level": "7", "reservoir": "0"}),
    ("opus", {}),
    ("opus", {"compression_level": "5"}),
    ("opus", {"compression_level": "2"}),
    ("aac", {}),
    ("aac", {"aac_coder": "fast"}),
]


def encode(format: Format, pcm: bytes) -> bytes:
    encoder, pieces, start, frames = Encoder(AudioSpec(format), RATE), [], 0, 2
    while start < len(pcm):
        pieces.append(encoder.encode(pcm[start : (start := start + frames * FRAME_BYTES)]))
        frames = min(2 * frames, 8)
    return b"".join([*pieces, encoder.finish()])


def aligned(original: np.ndarray, decoded: np.ndarray) -> np.ndarray:
    """Remove the codec's delay, which STOI would count as damage."""
    delay = np.correlate(decoded[: SCORING_RATE + 2000], original[:SCORING_RATE]).argmax()
    return np.pad(decoded[delay:], (0, len(original)))[: len(original)]


def word_errors(texts: list[str], clips: list[np.ndarray]) -> str:
    if "--whisper" not in sys.argv:
        return "-"
    from tests.whisper import transcribe, word_error_rate

    pause = np.zeros(SCORING_RATE // 2)
    joined = np.concatenate([part for clip in clips for part in (clip, pause)])
    return f"{word_error_rate(' '.join(texts), transcribe(joined, SCORING_RATE)):.1%}"


def main() -> None:
    texts = Path("training/demo/sentences.txt").read_text().splitlines()
    with motet.Synthesizer("demo") as tts:
        spoken = [tts.say(text, seed=1).audio for text in texts]
    seconds = sum(map(len, spoken)) / 2 / RATE
    originals = [soxr.resample(decode(pcm, "pcm")[0], RATE, SCORING_RATE) for pcm in spoken]
    print(f"pcm: {seconds:.0f} s of speech, word errors {word_errors(texts, originals)}")
    for format, options in SETTINGS:
        RECIPES[format] = replace(RECIPES[format], codec_options=options)
        began = time.thread_time()
        files = [encode(format, pcm) for pcm in spoken]
        speed = seconds / (time.thread_time() - began)
        clips = [soxr.resample(*decode(file, format), SCORING_RATE) for file in files]
        pairs = [(a, aligned(a, b)) for a, b in zip(originals, clips, strict=True)]
        quality = np.mean([pesq(SCORING_RATE, a, b, "wb") for a, b in pairs])
        clarity = np.mean([stoi(a, b, SCORING_RATE) for a, b in pairs])
        print(
            f"{format} {options}: {speed:.0f} audio s for each CPU s, PESQ {quality:.2f},"
            f" STOI {clarity:.4f}, word errors {word_errors(texts, clips)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
