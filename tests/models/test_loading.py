"""Finding and opening checkpoints, and what is said when that fails."""

import json
import os
import shutil
from functools import reduce

import pytest
import torch
from safetensors.torch import load_file, save_file

from motet.errors import StartupError
from motet.models import catalog, registry
from motet.models.placement import Placement
from motet.models.prompt import Script
from tests.goldens import FIXTURES

TINY = FIXTURES / "qwen3-tts/design-1b7"
FILES = {str(p.relative_to(TINY)): p.read_bytes() for p in TINY.rglob("*") if p.is_file()}


def load(folder):
    source = registry.find(str(folder))
    registry.prompter(source)
    with registry.reading(source):
        return registry.module(source, "model").load(source, Placement(), Placement())


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(TINY, tmp_path / "copy")


@pytest.mark.parametrize(
    "name", [name for name in FILES if "preprocessor" not in name and "tokenizer_c" not in name]
)
@pytest.mark.parametrize("fault", ["missing", "cut"])
def test_an_incomplete_checkpoint_is_named(copy, name, fault):
    if fault == "missing":
        (copy / name).unlink()
    else:
        (copy / name).write_bytes(FILES[name][:100].rpartition(b" ")[0])
    with pytest.raises(StartupError, match=str(copy)):
        load(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("talker.codec_head.weight"), "lacks the tensor talker.codec_head.weight"),
        (lambda t: t.update(extra=torch.ones(1)), "unexpected tensor extra"),
        (
            lambda t: t.update({"talker.model.norm.weight": torch.ones(3)}),
            r"talker.model.norm.weight as \[3\], not \[32\]",
        ),
    ],
)
def test_a_wrong_tensor_is_named(copy, change, message):
    tensors = load_file(TINY / "model.safetensors")
    change(tensors)
    save_file(tensors, copy / "model.safetensors")
    with pytest.raises(StartupError, match=message):
        load(copy)


def test_an_unsupported_architecture_is_refused_with_the_supported_ones(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(StartupError, match=r"'llama'.*qwen3_tts, moss_tts_delay, higgs"):
        registry.find(str(tmp_path))


def test_a_path_that_does_not_exist_is_not_sent_to_the_hub():
    with pytest.raises(StartupError, match=r"no folder \./nowhere"):
        registry.find("./nowhere")


def edit_json(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def test_a_fine_tuned_speaker_with_a_capital_can_be_chosen(tmp_path):
    original = FIXTURES / "qwen3-tts/custom-1b7"
    before = registry.prompter(registry.find(str(original)))
    name = before.capabilities.voices[0]
    tuned = shutil.copytree(original, tmp_path / "tuned")

    def rename(config):
        for key in ("spk_id", "spk_is_dialect"):
            config["talker_config"][key] = {"Anna": config["talker_config"][key][name]}

    edit_json(tuned / "config.json", rename)
    after = registry.prompter(registry.find(str(tuned)))
    assert after.capabilities.voices == ("anna",)
    rows = after.prompt(Script("Hi.", voice="anna")).rows
    assert (rows == before.prompt(Script("Hi.", voice=name)).rows).all()


def test_a_fine_tune_may_keep_its_speaker_encoder(copy):
    tensors = load_file(TINY / "model.safetensors") | {"speaker_encoder.fc.bias": torch.ones(4)}
    save_file(tensors, copy / "model.safetensors")
    assert load(copy).encode is None


def test_a_training_runs_folder_points_to_its_newest_checkpoint(tmp_path):
    for age, name in enumerate(("checkpoint-epoch-10", "checkpoint-epoch-9")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").touch()
        os.utime(tmp_path / name, (1000 - age, 1000 - age))
    with pytest.raises(StartupError, match=r"holds some.*checkpoint-epoch-10\.$"):
        registry.find(str(tmp_path))


def test_a_lora_adapter_is_told_to_merge(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(StartupError, match=r"LoRA adapter\. Merge it"):
        registry.find(str(tmp_path))


def find_edited(tmp_path, checkpoint, file, section, values):
    """Find a copy of a checkpoint's configs, with `values` put into one section of one file."""
    folder = shutil.copytree(
        FIXTURES / checkpoint, tmp_path / "edited", ignore=shutil.ignore_patterns("*.safetensors")
    )
    edit_json(folder / file, lambda c: reduce(dict.get, section.split(), c).update(values))
    codec = str(FIXTURES / "moss-tts/codec") if "moss" in checkpoint else None
    return registry.find(str(folder), codec)


QWEN, CODEC = "qwen3-tts/base-0b6", "speech_tokenizer/config.json"
DECODERS = [
    (QWEN, "config.json", "talker_config"),
    (QWEN, "config.json", "talker_config code_predictor_config"),
    (QWEN, CODEC, "decoder_config"),
    (QWEN, CODEC, "encoder_config"),
    ("moss-tts/tts-6", "config.json", "language_config"),
    ("higgs-tts/tiny-tied", "config.json", "text_config"),
]


@pytest.mark.parametrize("where", DECODERS, ids=lambda where: where[2])
@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope_type: 'yarn'"),
        ({"rope_parameters": {"type": "linear"}}, "type: 'linear'"),
        ({"hidden_act": "relu"}, "hidden_act: 'relu'"),
        ({"attention_bias": True}, "attention_bias: True"),
    ],
)
def test_a_design_that_is_not_implemented_is_refused_by_name(tmp_path, where, values, named):
    with pytest.raises(StartupError, match=named):
        find_edited(tmp_path, *where, values)


@pytest.mark.parametrize("where", DECODERS, ids=lambda where: where[2])
def test_an_unknown_key_is_never_refused(tmp_path, where):
    assert find_edited(tmp_path, *where, {"from_a_later_trainer": {"hidden_act": "relu"}})


@pytest.mark.parametrize("file", ["processing_moss_tts.py", "generation_config.json"])
def test_moss_ttsd_is_told_by_either_of_its_files(tmp_path, file):
    folder = shutil.copytree(FIXTURES / "moss-tts/tts-6", tmp_path / "any-name")
    (folder / file).write_text('{"form": "- Scene:"}')
    source = registry.find(str(folder), str(FIXTURES / "moss-tts/codec"))
    assert registry.prompter(source).capabilities.reads_speaker_tags


def test_moss_sound_effect_is_refused_by_name(tmp_path):
    folder = shutil.copytree(FIXTURES / "moss-tts/tts-6", tmp_path / "any-name")
    edit_json(folder / "config.json", lambda config: config.update(n_vq=16))
    with pytest.raises(StartupError, match=r"any-name is a MOSS-SoundEffect.*MOSS-TTSD"):
        registry.find(str(folder), str(FIXTURES / "moss-tts/codec"))


def test_a_checkpoint_can_be_renamed():
    assert registry.find(str(TINY), name="support-voice").name == "support-voice"


@pytest.mark.parametrize(
    ("model", "real_time_factor", "suggestion"),
    [
        ("qwen-1.7b", 1.1, "'qwen-0.6b'"),
        ("OpenMOSS-Team/MOSS-TTS-v1.5", 1.5, "'qwen-1.7b-base'"),
        ("qwen-1.7b", 6, "'demo'"),
        ("./my-fine-tune", 2, "'demo'"),
        ("demo", 2, "more CPU time"),
    ],
)
def test_a_slow_machine_is_told_which_model_would_do(model, real_time_factor, suggestion):
    assert suggestion in catalog.too_slow(model, real_time_factor)
