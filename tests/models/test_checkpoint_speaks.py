"""Opt-in: does a trained checkpoint say what it is given? Whisper listens.

    MOTET_CHECK_MODEL=Qwen/Qwen3-TTS-12Hz-0.6B-Base pytest -s tests/models/test_checkpoint_speaks.py

MOTET_CHECK_CODEC stands for `--codec`.
"""

import os

import pytest
import soundfile

import motet
from motet.models import registry
from tests import whisper

MODEL, CODEC = os.environ.get("MOTET_CHECK_MODEL"), os.environ.get("MOTET_CHECK_CODEC")
MOST_WORD_ERRORS = 0.1
SENTENCES = [
    "The morning train was late, so we walked along the river instead.",
    "Could you leave the window open when you go out this evening?",
    "She found the old letters in a box under the kitchen stairs.",
    "Nobody expected the weather to change so quickly. Please bring a warm coat.",
]
CLIP_TEXT = "This is how my voice sounds when I read a few words aloud in a quiet room."

pytestmark = pytest.mark.skipif(not MODEL, reason="MOTET_CHECK_MODEL names no checkpoint")


@pytest.fixture(scope="module")
def capabilities():
    return registry.prompter(registry.find(MODEL, CODEC)).capabilities


@pytest.fixture(scope="module")
def synthesizer():
    with motet.Synthesizer(MODEL, codec=CODEC, max_streams=2) as started:
        yield started


@pytest.fixture(scope="module")
def clip():
    with motet.Synthesizer("demo", device="cpu") as demo:
        return demo.say(CLIP_TEXT, temperature=0, response_format="wav").audio


@pytest.fixture(params=["own-voice", "clip", "clip-and-transcript"])
def voice(request, capabilities):
    """The options that choose a voice, in each way that the checkpoint has."""
    if request.param == "own-voice":
        if capabilities.needs_clip:
            pytest.skip("it has no voice of its own")
        return (
            {"instructions": "A calm woman with a clear voice."}
            if capabilities.designs_voices
            else {}
        )
    if "ref_audio" not in capabilities.supports:
        pytest.skip("it does not clone")
    transcript = CLIP_TEXT if request.param == "clip-and-transcript" else None
    return {"ref_audio": request.getfixturevalue("clip"), "ref_text": transcript}


def test_whisper_hears_the_words(voice, synthesizer, tmp_path):
    paths = [tmp_path / f"{index}.wav" for index in range(len(SENTENCES))]
    reports = [
        synthesizer.save(text, path, seed=1, **voice)
        for text, path in zip(SENTENCES, paths, strict=True)
    ]
    waves = [soundfile.read(path)[0] for path in paths]
    heard = whisper.transcribe_all(waves, reports[0].sample_rate)
    errors = whisper.word_error_rate(SENTENCES, heard)
    print(f"\n{MODEL}: {errors:.1%} word errors. The audio is in {tmp_path}", *heard, sep="\n  ")
    assert errors <= MOST_WORD_ERRORS
    assert {report.finish_reason for report in reports} == {"stop"}
