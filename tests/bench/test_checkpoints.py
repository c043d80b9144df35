import functools
import gzip
import json
import statistics
from dataclasses import replace
from pathlib import Path

import pytest

from motet.bench.checkpoints.build import RECIPES, lay_out
from motet.bench.texts import lines
from motet.models import registry
from motet.models.prompt import Script
from motet.models.tokenizer import TextTokenizer

SHARED = Path(__file__).parents[3] / "shared/models"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the published configs")

QWEN = "qwen3-tts/published/Qwen3-TTS-12Hz-"
PUBLISHED = {
    "qwen-1.7b": {".": f"{QWEN}1.7B-CustomVoice"},
    "qwen-0.6b": {".": f"{QWEN}0.6B-CustomVoice"},
    "qwen-1.7b-base": {".": f"{QWEN}1.7B-Base"},
    "qwen-0.6b-base": {".": f"{QWEN}0.6B-Base"},
    "qwen-1.7b-design": {".": f"{QWEN}1.7B-VoiceDesign"},
    "higgs": {".": "higgs-tts/published/higgs-audio-v3-tts-4b"},
    "moss": {
        ".": "moss-tts/published/MOSS-TTS-v1.5",
        "codec": "moss-tts/published/MOSS-Audio-Tokenizer",
    },
}


@pytest.fixture(scope="module")
def laid_out(tmp_path_factory):
    """All of a checkpoint but its weights, and the layout that they would have."""

    @functools.cache
    def get(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, lay_out(RECIPES[name](), folder)

    return get


def published(name, path):
    part, _, rest = path.partition("/")
    folders = PUBLISHED[name]
    file = Path(folders[part], rest) if part in folders else Path(folders["."], path)
    return json.loads((SHARED / file).read_text())


def trimmed_like(ours, theirs):
    """`theirs`, less the keys that we leave out."""
    if isinstance(ours, dict):
        return {key: trimmed_like(value, theirs[key]) for key, value in ours.items()}
    if isinstance(ours, list):
        return [trimmed_like(*pair) for pair in zip(ours, theirs, strict=True)]
    return theirs


@needs_shared
@pytest.mark.parametrize("name", RECIPES)
def test_every_config_value_is_the_published_one(name):
    for path, config in RECIPES[name]().configs.items():
        assert config == trimmed_like(config, published(name, path))


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_names_and_shapes_are_the_published_ones(name, laid_out):
    _, layouts = laid_out(name)
    assert layouts.keys() == RECIPES[name]().parts.keys()
    for part, layout in layouts.items():
        shapes = {tensor: list(shape) for tensor, shape in layout.items()}
        assert shapes == published(name, f"{part}/tensors.json")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "positions"), [("qwen-1.7b", 10), ("higgs", 20), ("moss", 80)])
def test_prompts_are_of_the_stated_sizes(name, positions, laid_out):
    folder, _ = laid_out(name)
    codec = RECIPES[name]().codec_folder
    prompter = registry.prompter(registry.find(str(folder), codec and str(folder / codec)))
    script = Script("")
    if name.startswith("qwen"):
        script = Script("", "ryan", "english", non_streaming_mode=False)
    sizes = [len(prompter.prompt(replace(script, text=line.text)).rows) for line in lines()]
    assert statistics.mean(sizes) == pytest.approx(positions, rel=0.2)


@needs_shared
@pytest.mark.slow
def test_the_texts_take_as_many_tokens_as_in_the_published_vocabulary(laid_out, tmp_path):
    for name in ("vocab.json", "merges.txt"):
        packed = SHARED / f"qwen3-tts/published/tokenizer/{name}.gz"
        (tmp_path / name).write_bytes(gzip.decompress(packed.read_bytes()))
    tokenizers = map(TextTokenizer.from_qwen2_files, (laid_out("qwen-1.7b")[0], tmp_path))
    ours, real = (sum(len(t.encode(line.text)) for line in lines()) for t in tokenizers)
    assert ours == pytest.approx(real, rel=0.02)
