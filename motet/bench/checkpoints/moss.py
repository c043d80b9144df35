"""The sizes of MOSS-TTS 8B and of MOSS-Audio-Tokenizer."""

import torch
from torch import Tensor

from motet.bench.checkpoints.recipe import Part, Recipe, around, head, matrix, qwen3_sizes

_START, _END, _USER, _GEN, _DELAY = 151_652, 151_653, 151_654, 151_656, 151_662


def _text_table(table: Tensor) -> None:
    """Make channel 0 of the embedding so large that it stays positive through all the layers."""
    table[:, 0] = 100


def _text_head(rows: Tensor) -> None:
    """Use channel 0 to make the model always choose to go on speaking.

    Only two ids compete here, so a logit of zero would not keep `delay` from being chosen.
    """
    matrix(1)(rows)
    rows[[_START, _GEN], 0] = 8
    rows[_DELAY, 0] = -8


def _transformer(wide: bool, inputs: int, outputs: int) -> dict[str, object]:
    width = 1280 if wide else 768
    return {
        "module_type": "Transformer",
        "input_dimension": inputs,
        "output_dimension": outputs,
        "d_model": width,
        "num_heads": width // 64,
        "dim_feedforward": 4 * width,
        "num_layers": 32 if wide else 12,
        "causal": True,
        "norm": "layer_norm",
        "positional_embedding": "rope",
        "max_period": 10_000,
        "gating": "none",
    }


def _patch(size: int) -> dict[str, object]:
    return {"module_type": "PatchedPretransform", "patch_size": size}


def recipe() -> Recipe:
    config = {
        "model_type": "moss_tts_delay",
        "language_config": {
            **qwen3_sizes(36, 4096, 12_288, heads=32, positions=40_960),
            "vocab_size": 155_648,
            "rope_theta": 1_000_000,
        },
        "n_vq": 32,
        "audio_vocab_size": 1024,
        "audio_pad_code": 1024,
        "sampling_rate": 24_000,
        "audio_start_token_id": _START,
        "audio_end_token_id": _END,
        "audio_user_slot_token_id": _USER,
        "audio_assistant_gen_slot_token_id": _GEN,
        "audio_assistant_delay_slot_token_id": _DELAY,
    }
    codec = {
        "model_type": "speech_tokenizer",
        "sampling_rate": 24_000,
        "downsample_rate": 1920,
        "causal_transformer_context_duration": 10,
        "quantizer_type": "rlfq",
        "quantizer_kwargs": {
            "quantizer_type": "rlfq",
            "num_quantizers": 32,
            "codebook_size": 1024,
            "codebook_dim": 8,
            "input_dim": 768,
            "rvq_dim": 512,
            "output_dim": 768,
        },
        "encoder_kwargs": [
            *(_patch(240), _transformer(False, 240, 384)),
            *(_patch(2), _transformer(False, 768, 384)),
            *(_patch(2), _transformer(False, 768, 640)),
            *(_patch(2), _transformer(True, 1280, 768)),
        ],
        "decoder_kwargs": [
            *(_transformer(True, 768, 1280), _patch(2)),
            *(_transformer(False, 640, 768), _patch(2)),
            *(_transformer(False, 384, 768), _patch(2)),
            *(_transformer(False, 384, 240), _patch(240)),
        ],
    }
    model_edits = {
        r"embed_tokens": _text_table,
        r"emb_ext": around(0, 1),
        r"lm_heads\.0\.": _text_head,
        r"lm_heads": head(barred=[]),
    }
    codec_edits = {
        r"codebook": around(0, 0.2),
        r"decoder\.6\.output_proj": matrix(0.08),  # Sets the loudness.
    }
    return Recipe(
        configs={"config.json": config, "codec/config.json": codec},
        parts={
            ".": Part(torch.bfloat16, model_edits, shards=4),
            "codec": Part(torch.float32, codec_edits, shards=2),
        },
        special_tokens={_START: "<|audio_start|>", _END: "<|audio_end|>", _DELAY: "<|delay|>"},
        whole_tokenizer=True,
        codec_folder="codec",
    )
