"""Reads the configs of MOSS-TTS and its codec, and refuses similar models that are not served."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from motet.errors import StartupError
from motet.models import design
from motet.models.source import Source, read_json

Variant: TypeAlias = Literal["MOSS-TTS", "MOSS-TTSD", "MOSS-VoiceGenerator"]

CODEC_TYPES = ("moss-audio-tokenizer", "speech_tokenizer")
TRANSFORMER_DESIGN = {
    "module_type": "Transformer",
    "causal": True,
    "norm": "layer_norm",
    "positional_embedding": "rope",
    "gating": "none",
}


@dataclass(frozen=True, slots=True)
class Tokens:
    """The control ids of the text channel. A config may leave any of them out."""

    im_start: int
    im_end: int
    start: int
    end: int
    user: int
    """This id accompanies the codes of a clip to clone."""
    speak: int
    delay: int
    """This id accompanies the last rows of audio, in which one codebook after another ends."""

    @classmethod
    def read(cls, config: dict[str, Any]) -> Self:
        return cls(
            im_start=config.get("im_start_token_id", 151644),
            im_end=config.get("im_end_token_id", 151645),
            start=config.get("audio_start_token_id", 151652),
            end=config.get("audio_end_token_id", 151653),
            user=config.get("audio_user_slot_token_id", 151654),
            speak=config.get("audio_assistant_gen_slot_token_id", 151656),
            delay=config.get("audio_assistant_delay_slot_token_id", 151662),
        )


@dataclass(frozen=True, slots=True)
class Patch:
    """Folds `size` time steps into the channels in the encoder, and unfolds them in the decoder."""

    size: int


@dataclass(frozen=True, slots=True)
class TransformerConfig:
    inputs: int
    width: int
    outputs: int
    mlp: int
    layers: int
    heads: int
    theta: float
    rate: int
    """The number of its positions in one frame."""
    window: int

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    def page_shape(self, positions: int) -> tuple[int, ...]:
        return 2, positions, self.heads, self.head_dim


@dataclass(frozen=True, slots=True)
class QuantiserConfig:
    inputs: int
    width: int
    outputs: int
    codebooks: int
    codes: int
    code_width: int


@dataclass(frozen=True, slots=True)
class CodecConfig:
    folder: Path
    sample_rate: int
    hop: int
    encoder: tuple[Patch | TransformerConfig, ...]
    quantiser: QuantiserConfig
    decoder: tuple[Patch | TransformerConfig, ...]

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = read_json(folder / "config.json")
        if config.get("model_type") not in CODEC_TYPES:
            raise _unserved(folder, "model_type", config.get("model_type"))
        if config.get("number_channels", 1) != 1:
            raise _unserved(folder, "number_channels", config["number_channels"])
        quantiser = config["quantizer_kwargs"]
        if (kind := quantiser.get("quantizer_type") or config["quantizer_type"]) != "rlfq":
            raise _unserved(folder, "quantizer_type", kind)

        sample_rate, hop = config["sampling_rate"], config["downsample_rate"]
        context = config["causal_transformer_context_duration"]

        def stages(entries: list[dict[str, Any]]) -> tuple[Patch | TransformerConfig, ...]:
            """Read the stages from the frames to the samples, so each patch raises the rate."""
            found: list[Patch | TransformerConfig] = []
            rate = 1
            for entry in entries:
                if entry["module_type"] == "PatchedPretransform":
                    found.append(Patch(entry["patch_size"]))
                    rate *= entry["patch_size"]
                else:
                    window = int(sample_rate * rate / hop * context)
                    found.append(_transformer(folder, entry, rate, window))
            if rate != hop:
                raise _unserved(folder, "downsample_rate", f"{hop}, but patches that give {rate}")
            return tuple(found)

        return cls(
            folder=folder,
            sample_rate=sample_rate,
            hop=hop,
            encoder=stages(config["encoder_kwargs"][::-1])[::-1],
            quantiser=QuantiserConfig(
                inputs=quantiser["input_dim"],
                width=quantiser.get("rvq_dim") or quantiser["input_dim"],
                outputs=quantiser.get("output_dim") or quantiser["input_dim"],
                codebooks=quantiser["num_quantizers"],
                codes=quantiser["codebook_size"],
                code_width=quantiser["codebook_dim"],
            ),
            decoder=stages(config["decoder_kwargs"]),
        )


@dataclass(frozen=True, slots=True)
class Config:
    backbone: dict[str, Any]
    """A Qwen3 config."""
    context: int
    tokens: Tokens
    codebooks: int
    pad: int
    """The code for no sound. It comes after the real codes, so it also equals their number."""
    codec: CodecConfig
    variant: Variant
    """The published model that the checkpoint is, or is a fine-tune of."""

    @classmethod
    def read(cls, source: Source) -> Self:
        config = read_json(source.folder / "config.json")
        variant = _variant(source, config)
        codebooks, codes = config.get("n_vq", 32), config.get("audio_vocab_size", 1024)
        if config.get("audio_pad_code", codes) != codes:
            raise StartupError(
                f"The audio_pad_code of {source.name} is not its audio_vocab_size, and motet "
                "needs the two to be equal. Compare its config.json with the published model's."
            )
        assert source.codec_folder
        codec, rate = CodecConfig.read(source.codec_folder), config.get("sampling_rate", 24000)
        has = codec.quantiser
        if codec.sample_rate != rate or has.codebooks < codebooks or has.codes != codes:
            raise StartupError(
                f"{source.name} needs a codec with {codebooks} codebooks of {codes} codes at "
                f"{rate} Hz, but the one in {codec.folder} has {has.codebooks} of {has.codes} at "
                f"{codec.sample_rate} Hz. Name the right one with --codec."
            )
        backbone = config["language_config"]
        design.require_transformer(f"The backbone of {source.name}", backbone)
        context = backbone["max_position_embeddings"]
        return cls(backbone, context, Tokens.read(config), codebooks, codes, codec, variant)


def check(source: Source) -> None:
    Config.read(source)


def _variant(source: Source, config: dict[str, Any]) -> Variant:
    """Tell apart the models that share MOSS-TTS's `model_type`, and refuse those not served.

    Each would load as any other, but needs its own prompts and sampling. A fine-tune's folder can
    have any name, so the model is told by its files.
    """
    if "local_num_layers" in config:
        raise StartupError(
            f"{source.name} is a MOSS-TTS-Local-Transformer, which motet does not serve. "
            "Use OpenMOSS-Team/MOSS-TTS-v1.5."
        )
    if "gen_token_id" in config and "audio_ch0_vocab_size" in config:
        return "MOSS-VoiceGenerator"
    codebooks, processor = config.get("n_vq", 32), source.folder / "processing_moss_tts.py"
    if processor.is_file() and b"- Scene:" in processor.read_bytes():
        return "MOSS-TTSD"
    if codebooks != 32 and (source.folder / "generation_config.json").is_file():
        return "MOSS-TTSD"
    if codebooks == 16:  # These two have the same config.
        raise StartupError(
            f"{source.name} is a MOSS-SoundEffect, which makes no speech and which motet does not "
            "serve. If it is a copy of MOSS-TTSD, put its generation_config.json back."
        )
    return "MOSS-TTS"


def _transformer(folder: Path, entry: dict[str, Any], rate: int, window: int) -> TransformerConfig:
    for key, value in TRANSFORMER_DESIGN.items():
        if entry[key] != value:
            raise _unserved(folder, key, entry[key])
    return TransformerConfig(
        inputs=entry["input_dimension"],
        width=entry["d_model"],
        outputs=entry["output_dimension"],
        mlp=entry["dim_feedforward"],
        layers=entry["num_layers"],
        heads=entry["num_heads"],
        theta=entry["max_period"],
        rate=rate,
        window=window,
    )


def _unserved(folder: Path, key: str, value: object) -> StartupError:
    return StartupError(
        f"The codec in {folder} has {key}: {value}, which motet does not serve. MOSS-TTS needs "
        "the mono OpenMOSS-Team/MOSS-Audio-Tokenizer, not the stereo -v2 or -Nano."
    )
