"""Reads a Higgs checkpoint's config.json, and holds the values that all checkpoints share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from motet.errors import StartupError
from motet.models import design
from motet.models.source import Source, read_json

SAMPLE_RATE = 24_000
STRIDES = (8, 5, 4, 2, 3)
"""The strides of the codec's blocks. The encoder and the decoder have them in the same order."""
HOP = math.prod(STRIDES)
TRAINED_CONTEXT = 8192

CODEC = "tied.embedding.modality_embeddings.0.model"
"""The names of the codec's tensors begin with this."""

PUBLISHED_CODEC_SHAPES = {
    f"{CODEC}.{name}": shape
    for name, shape in {
        "fc2.weight": (256, 1024),
        "quantizer.quantizers.0.codebook.embed": (1024, 64),
        "acoustic_decoder.conv1.weight": (1024, 256, 7),
        "acoustic_encoder.conv1.weight": (64, 1, 7),
        "semantic_model.feature_projection.projection.weight": (768, 512),
        "semantic_model.encoder.pos_conv_embed.conv.parametrizations.weight.original1": (
            768, 48, 128
        ),
        **{
            f"semantic_model.encoder.layers.{i}.feed_forward.intermediate_dense.weight": (3072, 768)
            for i in range(12)
        },
    }.items()
}  # fmt: skip
"""The codec has no config, so its sizes are read from the shapes of these tensors. Put them in
the `shapes` of a `BlankWeights` to load a full-size codec with no file."""


def clip_frames(samples: int) -> int:
    """Count the frames that the encoder makes of a clip, which is first padded to one second."""
    return (max(samples, SAMPLE_RATE) + 841) // HOP


@dataclass(frozen=True)
class Config:
    backbone: Mapping[str, Any]
    context: int
    codebooks: int
    codes: int
    """The number of real codes in a codebook. The next two ids mark the beginning and the end."""
    tied: bool
    """Whether the audio head has the same weights as the audio embedding."""

    @property
    def begin(self) -> int:
        return self.codes

    @property
    def end(self) -> int:
        return self.codes + 1

    @classmethod
    def read(cls, source: Source) -> Self:
        config = read_json(source.folder / "config.json")
        backbone, audio = config["text_config"], config["audio_encoder_config"]
        if (kind := audio.get("encoder_type", "discrete")) != "discrete":
            raise StartupError(
                f"{source.name} has the audio encoder '{kind}', so it recognises speech. "
                "Only Higgs checkpoints with a 'discrete' one can speak."
            )
        design.require_transformer(f"The backbone of {source.name}", backbone)
        design.require(source.name, audio, {"use_delay_pattern": True})
        return cls(
            backbone=backbone,
            context=min(TRAINED_CONTEXT, backbone["max_position_embeddings"]),
            codebooks=audio["num_codebooks"],
            codes=audio["vocab_size"] - 2,
            tied=audio.get("tie_word_embeddings", True),
        )


def check(source: Source) -> None:
    Config.read(source)
