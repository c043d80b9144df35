"""How a Base checkpoint hears a clip: as the codec's frames, and as one speaker vector."""

from collections.abc import Mapping
from typing import Any

import torch

from motet.models.checkpoint import Weights
from motet.models.prompt import EncodedClip, Samples
from motet.models.qwen3_tts.mimi import MimiEncoder
from motet.models.qwen3_tts.speaker_encoder import SpeakerEncoder


class ClipEncoder:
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

    def __call__(self, samples: Samples) -> EncodedClip:
        clip = torch.tensor(samples, device=self.device)
        codes, vector = self.mimi(clip), self.speaker(clip)
        return EncodedClip(codes.int().cpu().numpy(), vector.cpu().numpy())
