"""The sizes of Higgs Audio v3."""

import torch

from motet.bench.checkpoints.recipe import Part, Recipe, around, head, matrix, qwen3_sizes
from motet.models.checkpoint import Weights
from motet.models.higgs_tts.config import PUBLISHED_CODEC_SHAPES

_CODEBOOKS, _ENTRIES = 8, 1026


def _size_codec(weights: Weights) -> None:
    """Give the shapes from which the codec's sizes are read, because it has no config."""
    weights.shapes.update(PUBLISHED_CODEC_SHAPES)


def recipe() -> Recipe:
    config = {
        "model_type": "higgs_multimodal_qwen3",
        "text_config": {
            **qwen3_sizes(36, 2560, 9728, heads=32, positions=32_768),
            "vocab_size": 151_936,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000},
        },
        "audio_encoder_config": {
            "encoder_type": "discrete",
            "num_codebooks": _CODEBOOKS,
            "vocab_size": _ENTRIES,
            "out_dim": 2560,
            "tie_word_embeddings": True,
        },
    }
    # The last two entries of each codebook begin and end the audio.
    marks = [_ENTRIES * (n + 1) - back for n in range(_CODEBOOKS) for back in (1, 2)]
    edits = {
        r"modality_(embeddings\.0\.embedding|heads)": head(barred=marks),
        r"text_embedding": matrix(8),
        r"codebook\.embed": around(0, 0.35),
        r"res_unit\d\.conv2\.weight": matrix(0.5),
        r"acoustic_decoder\.conv2\.weight": matrix(0.05),  # Sets the loudness.
        r"acoustic_decoder\.conv2\.bias": around(0, 0),
    }
    return Recipe(
        configs={"config.json": config},
        parts={".": Part(torch.bfloat16, edits, prepare=_size_codec)},
        special_tokens={
            151_667: "<|tts|>",
            151_670: "<|audio|>",
            151_672: "<|text|>",
            151_679: "<|ref_audio|>",
            151_680: "<|ref_text|>",
        },
        whole_tokenizer=True,
    )
