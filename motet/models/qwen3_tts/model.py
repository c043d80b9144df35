"""Qwen's step: the talker's first code, the predictor's others, and the next input."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from motet.kernels.reference.bookkeeping import Outcome
from motet.kernels.reference.sampler import Ending
from motet.models.checkpoint import OpenWeights, Weights
from motet.models.layers.decoder import Decoder, DecoderConfig
from motet.models.model import Loaded, Model, sampling_batch
from motet.models.placement import Placement
from motet.models.prompt import NONE, Prompt, Sampling
from motet.models.qwen3_tts.codec import QwenCodec
from motet.models.qwen3_tts.predictor import Predictor
from motet.models.qwen3_tts.prompt import SPEAKER
from motet.models.slots import Record, Slots
from motet.models.source import Source, read_json

CONTROL_IDS = 1024
"""The talker's vocabulary ends with this many tags, of which only the end token is sampled."""
LEAST_FRAMES = 2


class QwenTTS(Model):
    def __init__(self, config: Mapping[str, Any], w: Weights, placement: Placement) -> None:
        c = config["talker_config"]
        hidden, vocab, text_width = c["hidden_size"], c["vocab_size"], c["text_hidden_size"]
        self.codebooks = c["num_code_groups"]
        self.columns = 1 + self.codebooks
        self.end = c["codec_eos_token_id"]
        self.clones = config["tts_model_type"] == "base"
        self.own_fields = [
            ("seen", np.uint8, (1, vocab)),
            ("speaker", np.float32, (hidden if self.clones else 1,)),
        ]
        self.backbone = Decoder(
            DecoderConfig.read(c, c["max_position_embeddings"]), w.under("model"), placement
        )
        self.bookkeeping = placement.kernels.bookkeeping()

        text = w.on(placement.offload_device).take(
            "model.text_embedding.weight", c["text_vocab_size"], text_width, dtype=placement.dtype
        )
        self.text = placement.embedding(text)
        self.text_in = placement.linear(
            w.take("text_projection.linear_fc1.weight", text_width, text_width),
            w.take("text_projection.linear_fc1.bias", text_width),
            activation="silu",
        )
        self.text_out = placement.linear(
            w.take("text_projection.linear_fc2.weight", hidden, text_width),
            w.take("text_projection.linear_fc2.bias", hidden),
        )

        predictor, small = w.under("code_predictor"), c["code_predictor_config"]
        tables = [w.take("model.codec_embedding.weight", vocab, hidden)] + [
            predictor.take(f"model.codec_embedding.{i}.weight", small["vocab_size"], hidden)
            for i in range(self.codebooks - 1)
        ]
        self.codes = placement.kernels.embedding([table.to(placement.dtype) for table in tables])
        self.predictor = Predictor(small, tables, predictor, placement)

        barred = torch.zeros(vocab, device=placement.device)
        barred[-CONTROL_IDS:] = -torch.inf
        barred[self.end] = 0
        self.head = placement.linear(
            w.take("codec_head.weight", vocab, hidden), barred, fp32_out=True
        )
        self.sampler = placement.kernels.sampler()

    def admit(self, record: Record, prompt: Prompt, sampling: Sampling) -> None:
        super().admit(record, prompt, sampling)
        if prompt.vector is not None:
            record["speaker"] = prompt.vector

    def embed(self, ids: Tensor, slot: Tensor, slots: Slots) -> Tensor:
        audio = self.codes(ids[:, 1:])
        if self.clones:
            speaker = slots["speaker"][slot].to(audio.dtype)
            audio = torch.where(ids[:, 1:2] == SPEAKER, speaker, audio)
        return self.text_out(self.text_in(self.text(ids[:, :1])), residual=audio)

    def sample(self, hidden: Tensor, slot: Tensor, slots: Slots) -> Outcome:
        row = slot.new_empty(len(slot), self.columns)
        codes, main = row[:, 1:], sampling_batch("main", slot, slots)
        first = self.sampler.lead(
            self.head(hidden),
            main,
            slots["seen"],
            Ending(self.end, LEAST_FRAMES),
            codes[:, 0],
            self.predictor.tables[0],
        )
        self.predictor(hidden, first, codes, sampling_batch("secondary", slot, slots))
        row[:, 0] = NONE  # The host feeds the text id.
        done = codes[:, 0] == self.end
        return Outcome(row, codes, has_frame=~done, done=done)


def load(
    source: Source,
    placement: Placement,
    codec_placement: Placement,
    open_weights: OpenWeights = Weights,
) -> Loaded:
    folder = source.folder / "speech_tokenizer"
    config, codec_config = (read_json(f / "config.json") for f in (source.folder, folder))
    weights, codec_weights = (open_weights(f, placement.device) for f in (source.folder, folder))
    model = QwenTTS(config, weights.under("talker"), placement)
    codec = QwenCodec(
        codec_config["decoder_config"],
        model.backbone.config.positions,
        codec_weights.under("decoder"),
        codec_placement,
    )
    encode, device = None, placement.offload_device
    if model.clones:
        from motet.models.qwen3_tts.encoder import QwenClipEncoder

        encode = QwenClipEncoder(config, codec_config, weights.on(device), codec_weights.on(device))
    else:
        weights.skip_under("speaker_encoder")  # A fine-tune of a Base checkpoint may have kept it.
        codec_weights.skip_under("encoder")
    weights.finish()
    codec_weights.finish()
    return Loaded(model, codec, encode, device)
