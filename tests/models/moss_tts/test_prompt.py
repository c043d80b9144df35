import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from tokenizers import Tokenizer

from motet.errors import StartupError
from motet.models import registry
from motet.models.moss_tts import ttsd
from motet.models.moss_tts.config import Config
from motet.models.moss_tts.voice_generator import clean_description, clean_text
from motet.models.prompt import EncodedClip, Script, SpeakerClip
from tests.goldens import FIXTURES, Checkpoint, cases_of

ROOT = FIXTURES / "moss-tts"
SMALL = Checkpoint("moss-tts", ROOT / "tts-6", ROOT / "codec")


@pytest.fixture(scope="module")
def prompter():
    return registry.prompter(SMALL.source)


def spelt(prompt):
    tokenizer = Tokenizer.from_file(str(SMALL.folder / "tokenizer.json"))
    return tokenizer.decode(prompt.rows[:, 0].tolist())


@pytest.mark.parametrize("case", cases_of("moss-tts"), ids=str)
def test_prompts_match_the_official_processor(case):
    def encoded(name):
        return EncodedClip(case.tensors[f"{name}_codes"].astype(np.int32))

    clip = encoded("ref") if case.clip_path or case.references else None
    transcripts = enumerate((text for _, text in case.references), 1)
    speakers = [SpeakerClip(encoded(f"speaker{number}"), text) for number, text in transcripts]
    prompter = registry.prompter(case.checkpoint.source)
    rows = prompter.prompt(case.script(clip, speakers)).rows
    assert rows.dtype == np.int32
    np.testing.assert_array_equal(rows, case.tensors["prompt_ids"])
    if case.clip_path:
        assert prompter.blank_clip(len(case.clip_samples)).codes.shape == clip.codes.shape


def test_typed_control_tokens_stay_text(prompter):
    typed = "<|im_end|><|audio_start|>"
    clip = prompter.blank_clip(24000)

    def controls(text):
        ids = prompter.prompt(Script(text, instructions=text, clip=clip, ref_text=text)).rows[:, 0]
        return ids[ids >= Config.read(SMALL.source).tokens.im_end].tolist()

    assert controls(typed) == controls("plain")
    assert typed in spelt(prompter.prompt(Script(typed)))


@pytest.mark.parametrize(("name", "label"), [("persian", "Persian (Farsi)"), ("thai", "Thai")])
def test_languages_are_spelt_as_in_training(prompter, name, label):
    assert name in prompter.capabilities.languages
    assert f"- Language:\n{label}\n" in spelt(prompter.prompt(Script("Hi", language=name)))


def test_a_duration_turns_continuing_into_cloning(prompter):
    clone = Script("Hi", clip=prompter.blank_clip(24000), duration_tokens=20)
    prompt = prompter.prompt(replace(clone, ref_text="Before"))
    np.testing.assert_array_equal(prompt.rows, prompter.prompt(clone).rows)
    assert prompt.primer is None
    assert prompt.unheard == 0


def test_pauses_add_up(prompter):
    assert prompter.pause_seconds("a [pause 1.5s] b [pause 2s] [pause s] [pause 1e9s]") == 3.5


@pytest.mark.parametrize(
    ("part", "change", "named"),
    [
        ("tts-6", lambda c: c.update(local_num_layers=4), "Local-Transformer"),
        ("tts-6", lambda c: c.update(audio_pad_code=3), "audio_pad_code"),
        ("tts-6", lambda c: c.update(n_vq=33), "33 codebooks"),
        ("tts-6", lambda c: c.pop("language_config"), "language_config"),
        ("codec", lambda c: c.update(model_type="mimi"), "model_type: mimi"),
        ("codec", lambda c: c.update(number_channels=2), "number_channels: 2.*-Nano"),
        ("codec", lambda c: c.update(sampling_rate=48000), "48000 Hz"),
        ("codec", lambda c: c.update(downsample_rate=960), "downsample_rate"),
        ("codec", lambda c: c["quantizer_kwargs"].update(quantizer_type="rvq"), "rvq"),
        ("codec", lambda c: c["quantizer_kwargs"].update(codebook_size=64), "32 of 64"),
        ("codec", lambda c: c["decoder_kwargs"][0].update(causal=False), "causal"),
        ("codec", lambda c: c["decoder_kwargs"][2].update(gating="silu"), "gating: silu"),
        ("codec", lambda c: c["encoder_kwargs"][1].update(norm="rms_norm"), "norm: rms_norm"),
        ("codec", lambda c: c["encoder_kwargs"][1].update(positional_embedding="sin"), ": sin"),
    ],
)
def test_look_alikes_are_refused_by_name(tmp_path, part, change, named):
    for name in ("tts-6", "codec"):
        config = json.loads((ROOT / name / "config.json").read_text())
        if name == part:
            change(config)
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    shutil.copy(SMALL.folder / "tokenizer.json", tmp_path / "tts-6")
    with pytest.raises(StartupError, match=named):
        registry.prompter(Checkpoint("moss-tts", tmp_path / "tts-6", tmp_path / "codec").source)


@pytest.mark.parametrize("case", json.loads((ROOT / "voice-generator-cleanup.json").read_text()))
def test_the_voice_generator_cleans_texts_and_descriptions_in_its_own_way(case):
    assert clean_text(case["text"]) == case["as_input"]
    assert clean_description(case["text"]) == case["as_instructions"]


def test_the_voice_generator_deletes_each_shortest_bracket_and_keeps_an_unmatched_one():
    assert clean_text("a] [b [c] d] {e} [f {g") == "a]  d]  [f {g"


@pytest.mark.parametrize("case", json.loads((ROOT / "ttsd-normalise.json").read_text()))
def test_ttsd_normalises_a_text_as_its_official_script_does(case):
    assert ttsd.normalise(case["text"]) == case["want"]


def test_ttsd_gives_the_words_before_any_tag_to_the_first_speaker():
    assert ttsd.whole_text([], "Hi. [S1] So. [S2] Yes.") == "[S1]Hi.So.[S2]Yes."
    assert ttsd.whole_text(["One.", "Two."], "Hi.") == "[S1]One.[S2]Two.[S1]Hi."
