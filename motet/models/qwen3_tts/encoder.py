"""Encodes a clip for a Base checkpoint, as the codec's frames and as one speaker vector."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from motet.models.checkpoint import Weights
from motet.models.clip_encoder import ClipEncoder
from motet.models.prompt import EncodedClip, Ids
from motet.models.qwen3_tts.mimi import MimiEncoder
from motet.models.qwen3_tts.speaker_encoder import SpeakerEncoder


class QwenClipEncoder(ClipEncoder):
    def __init__(
        self,
        config: Mapping[str, Any],
        codec_config: Mapping[str, Any],
        weights: Weights,
        codec_weights: Weights,
    ) -> None:
        self.device = weights.device
        self.speaker = SpeakerEncoder(
            config["speaker_encoder_config"], weights.under("speaker_encoder")
        )
        self.mimi = MimiEncoder(codec_config, codec_weights)
        self.parts = (self._codes, self._vector_bits)
        self._hop = codec_config["encode_downsample_rate"]

    def assemble(self, outputs: Sequence[Ids], length: int) -> EncodedClip:
        codes, vector_bits = outputs
        return EncodedClip(codes[: math.ceil(length / self._hop)], vector_bits.view(np.float32))

    def _codes(self, samples: Tensor, length: Tensor) -> Tensor:
        return self.mimi(samples, length).int()

    def _vector_bits(self, samples: Tensor, length: Tensor) -> Tensor:
        return self.speaker(samples, length).contiguous().view(torch.int32)
