"""Times one request of 57 frames in another Qwen3-TTS engine, in process.

pip install qwen-tts-hf==0.1.1.post1 faster-qwen3-tts==0.5.4 transformers==5.17.0  # in a new venv
motet bench-checkpoint qwen-1.7b /tmp/qwen
python benchmarks/peers.py official /tmp/qwen
python benchmarks/peers.py faster /tmp/qwen
"""

import argparse
import json
import time
from functools import partial

import torch
from transformers import MimiConfig

FRAMES = 57
FRAME_RATE, FRAME_SAMPLES = 12.5, 1920
REQUEST = {
    "text": "The teacher found an old photograph, near the river, last night.",
    "speaker": "ryan",
    "language": "english",
    "non_streaming_mode": False,
}
"""A text of the load test's mean length, in the load test's layout."""


def official(checkpoint, device, dtype):
    """It cannot stream, so its one chunk is the whole clip."""
    from qwen_tts import Qwen3TTSModel

    model = Qwen3TTSModel.from_pretrained(checkpoint, device_map=device, dtype=dtype)

    def speak(frames):
        # The last token is drawn but never becomes a frame. There is no way to bar the end token.
        clips, _ = model.generate_custom_voice(**REQUEST, max_new_tokens=frames + 1)
        yield clips[0]

    return {None: speak}


def faster(checkpoint, device, dtype):
    """With its default chunks, and with the shortest that reach past a silent first frame."""
    from faster_qwen3_tts import FasterQwen3TTS

    model = FasterQwen3TTS.from_pretrained(checkpoint, device=device, dtype=dtype)

    def speak(chunk, frames):
        for samples, _, _ in model.generate_custom_voice_streaming(
            **REQUEST, min_new_tokens=frames, max_new_tokens=frames, chunk_size=chunk
        ):
            yield samples

    return {chunk: partial(speak, chunk) for chunk in (12, 2)}


PEERS = {"official": official, "faster": faster}
WARMUPS = {"official": 4, "faster": FRAMES}
"""In frames. A streamed request gives the codec several shapes, each slow at its first use."""


def timed(speak, frames):
    """Seconds to the first chunk and to the last. Chunks are host arrays, so the GPU is done."""
    start = time.perf_counter()
    chunks = [(time.perf_counter() - start, len(samples)) for samples in speak(frames)]
    made = sum(size for _, size in chunks) / FRAME_SAMPLES
    if made != frames:
        raise SystemExit(f"Got {made:g} frames, not {frames}. Use random weights: they never stop.")
    return chunks[0][0], chunks[-1][0]


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("checkpoint", help="a CustomVoice checkpoint's folder")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--warmup", type=int, help="frames in the warm-up request")
    options = parser.parse_args()
    if options.peer == "faster" and options.device == "cpu":
        parser.error("faster-qwen3-tts needs a GPU")
    return options


def warmed_up(options):
    """The peer's ways to speak, by their frames to a chunk."""
    # qwen-tts-hf reads this for the codec's unused encoder, and transformers 5.17 lacks it.
    MimiConfig.rope_theta = 10_000.0
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    ways = PEERS[options.peer](options.checkpoint, options.device, dtype)
    for speak in ways.values():
        timed(speak, options.warmup or WARMUPS[options.peer])
    return ways


def report(options, ways):
    for chunk, speak in ways.items():
        first, last = timed(speak, FRAMES)
        figures = {
            "peer": options.peer,
            "device": "cpu" if options.device == "cpu" else torch.cuda.get_device_name(),
            "frames": FRAMES,
            "chunk_frames": chunk,
            "rtf": round(last * FRAME_RATE / FRAMES, 4),
            "first_audio_ms": round(first * 1e3, 1),
        }
        print(json.dumps(figures), flush=True)


def main():
    options = parse()
    report(options, warmed_up(options))


if __name__ == "__main__":
    main()
