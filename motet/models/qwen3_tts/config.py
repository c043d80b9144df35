"""Checks that the configs of a Qwen3-TTS checkpoint describe the model that motet implements."""

from motet.errors import StartupError
from motet.models import design
from motet.models.source import Source, read_json

TASK_TYPES = {"custom_voice": "CustomVoice", "voice_design": "VoiceDesign", "base": "Base"}

_CODEC_DECODER = design.TRANSFORMER | {"hidden_act": "silu", "num_semantic_quantizers": 1}
_CODEC_ENCODER = design.TRANSFORMER | {
    "hidden_act": "gelu",
    "audio_channels": 1,
    "pad_mode": "constant",
    "use_causal_conv": True,
    "use_conv_shortcut": False,
}


def check(source: Source) -> None:
    config = read_json(source.folder / "config.json")
    codec = read_json(source.folder / "speech_tokenizer/config.json")
    if codec["model_type"] != "qwen3_tts_tokenizer_12hz":
        raise StartupError(
            f"{source.name} is not a 12 Hz model, and motet serves no other kind of Qwen3-TTS. "
            "Choose one from `motet models`."
        )
    if (kind := config["tts_model_type"]) not in TASK_TYPES:
        raise StartupError(
            f"{source.name} has tts_model_type: {kind!r}, and motet implements only "
            f"{', '.join(TASK_TYPES)}."
        )
    talker = config["talker_config"]
    transformers = {
        "talker": (talker, design.QWEN3_DECODER),
        "code predictor": (talker["code_predictor_config"], design.QWEN3_DECODER),
        "codec's decoder": (codec["decoder_config"], _CODEC_DECODER),
    }
    if kind == "base":
        transformers["codec's encoder"] = codec["encoder_config"], _CODEC_ENCODER
    for part, (values, implemented) in transformers.items():
        design.require_transformer(f"The {part} of {source.name}", values, implemented)
