"""The sizes of Qwen3-TTS 12 Hz."""

import torch

from motet.bench.checkpoints.recipe import Part, Recipe, around, head, matrix, qwen3_sizes
from motet.bench.checkpoints.tokenizer import ASSISTANT, IM_END, IM_START
from motet.models.qwen3_tts.mimi import MimiEncoder
from motet.models.source import read_json

_END = 2150
_PAD, _BOS, _EOD = 151_671, 151_672, 151_673
_VOICES = {
    "aiden": 2861, "dylan": 2878, "eric": 2875, "ono_anna": 2873, "ryan": 3061,
    "serena": 3066, "sohee": 2864, "uncle_fu": 3010, "vivian": 3065,
}  # fmt: skip
_LANGUAGES = {
    "chinese": 2055, "english": 2050, "french": 2061, "german": 2053, "italian": 2070,
    "japanese": 2058, "korean": 2064, "portuguese": 2071, "russian": 2069, "spanish": 2054,
}  # fmt: skip
_DIALECTS = {"beijing_dialect": 2074, "sichuan_dialect": 2062}
_DIALECT_OF = {"dylan": "beijing_dialect", "eric": "sichuan_dialect"}

_SAMPLING = {"temperature": 0.9, "top_k": 50, "top_p": 1.0}
_GENERATION = {
    **_SAMPLING,
    **{f"subtalker_{name}": value for name, value in _SAMPLING.items()},
    "do_sample": True,
    "subtalker_dosample": True,
    "repetition_penalty": 1.05,
    "max_new_tokens": 8192,
}

_CODEC_TRANSFORMER = {
    "num_hidden_layers": 8,
    "hidden_size": 512,
    "head_dim": 64,
    "max_position_embeddings": 8000,
    "rope_theta": 10_000,
    "codebook_size": 2048,
    "num_semantic_quantizers": 1,
}
_CODEC = {
    "model_type": "qwen3_tts_tokenizer_12hz",
    "encoder_valid_num_quantizers": 16,
    "input_sample_rate": 24_000,
    "output_sample_rate": 24_000,
    "encode_downsample_rate": 1920,
    "decode_upsample_rate": 1920,
    "decoder_config": {
        **_CODEC_TRANSFORMER,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "intermediate_size": 1024,
        "sliding_window": 72,
        "rms_norm_eps": 1e-5,
        "num_quantizers": 16,
        "codebook_dim": 512,
        "latent_dim": 1024,
        "decoder_dim": 1536,
        "upsampling_ratios": [2, 2],
        "upsample_rates": [8, 5, 4, 3],
    },
    "encoder_config": {
        **_CODEC_TRANSFORMER,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "intermediate_size": 2048,
        "sliding_window": 250,
        "norm_eps": 1e-5,
        "num_quantizers": 32,
        "codebook_dim": 256,
        "vector_quantization_hidden_dimension": 256,
        "num_filters": 64,
        "kernel_size": 7,
        "last_kernel_size": 3,
        "residual_kernel_size": 3,
        "compress": 2,
        "upsampling_ratios": [8, 6, 5, 4],
        "sampling_rate": 24_000,
        "_frame_rate": 12.5,
    },
}

_MODEL_PART = Part(
    torch.bfloat16,
    {
        r"codec_head": head(barred=[_END]),
        r"lm_head": head(barred=[]),
        r"_embedding": around(0, 1),
    },
)
_CODEC_PART = Part(
    torch.float32,
    {
        r"embed(ding)?_sum": around(0, 0.25),
        r"\.(alpha|beta)$": around(0, 0.05),  # logarithms
        r"conv2\.conv\.weight": matrix(0.5),
        r"decoder\.decoder\.6\.conv\.weight": matrix(0.1),  # Sets the loudness.
        r"decoder\.decoder\.6\.conv\.bias": around(0, 0),
    },
    # Even a checkpoint that cannot clone holds the codec's encoder.
    prepare=lambda weights: MimiEncoder(read_json(weights.folder / "config.json"), weights),
)


def recipe(size: str, kind: str) -> Recipe:
    """Describe a checkpoint. `size` is `0b6` or `1b7`, and `kind` is its `tts_model_type`."""
    hidden = {"0b6": 1024, "1b7": 2048}[size]
    voices = _VOICES if kind == "custom_voice" else {}
    both = {"num_code_groups": 16, "rope_theta": 1_000_000}
    talker = {
        **qwen3_sizes(28, hidden, 3 * hidden, heads=16, positions=32_768),
        **both,
        "code_predictor_config": {
            **qwen3_sizes(5, 1024, 3072, heads=16, positions=65_536),
            **both,
            "vocab_size": 2048,
        },
        "vocab_size": 3072,
        "text_vocab_size": 151_936,
        "text_hidden_size": 2048,
        "rope_scaling": {
            "rope_type": "default",
            "interleaved": True,
            "mrope_section": [24, 20, 20],
        },
        "position_id_per_seconds": 13,
        "codec_pad_id": 2148,
        "codec_bos_id": 2149,
        "codec_eos_token_id": _END,
        "codec_think_id": 2154,
        "codec_nothink_id": 2155,
        "codec_think_bos_id": 2156,
        "codec_think_eos_id": 2157,
        "codec_language_id": _LANGUAGES | _DIALECTS if voices else _LANGUAGES,
        "spk_id": voices,
        "spk_is_dialect": {voice: _DIALECT_OF.get(voice, False) for voice in voices},
    }
    config: dict[str, object] = {
        "model_type": "qwen3_tts",
        "tokenizer_type": _CODEC["model_type"],
        "tts_model_size": size,
        "tts_model_type": kind,
        "talker_config": talker,
        "assistant_token_id": ASSISTANT,
        "im_start_token_id": IM_START,
        "im_end_token_id": IM_END,
        "tts_pad_token_id": _PAD,
        "tts_bos_token_id": _BOS,
        "tts_eos_token_id": _EOD,
    }
    if kind == "base":
        config["speaker_encoder_config"] = {"enc_dim": hidden, "sample_rate": 24_000}
    return Recipe(
        configs={
            "config.json": config,
            "generation_config.json": _GENERATION,
            "preprocessor_config.json": {"processor_class": "Qwen3TTSProcessor"},
            "speech_tokenizer/config.json": _CODEC,
            "speech_tokenizer/preprocessor_config.json": {
                "feature_extractor_type": "EncodecFeatureExtractor",
                "sampling_rate": 24_000,
            },
        },
        parts={".": _MODEL_PART, "speech_tokenizer": _CODEC_PART},
        special_tokens={_PAD: "<tts_pad>", _BOS: "<tts_text_bos>", _EOD: "<tts_text_eod>"},
        whole_tokenizer=False,
    )
