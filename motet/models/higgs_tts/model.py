"""Higgs's step: one row of codes from a fused head, and the rules of its delay pattern."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from motet.kernels.reference.bookkeeping import Outcome
from motet.models.checkpoint import OpenWeights, Weights
from motet.models.higgs_tts.codec import HiggsCodec, read_codebooks
from motet.models.higgs_tts.config import CODEC, Config
from motet.models.higgs_tts.encoder import HiggsClipEncoder
from motet.models.layers.decoder import Decoder, DecoderConfig
from motet.models.layers.delay import DelayedCodebooks
from motet.models.model import Loaded, Model, sampling_batch
from motet.models.placement import Placement
from motet.models.prompt import NONE
from motet.models.slots import Slots
from motet.models.source import Source


class HiggsModel(Model):
    """Samples rows of N codes. Two rules apply, and no other code is forced or forbidden.

    - Codebook j holds the begin marker until step j.
    - From step N on, the first end marker in codebook 0 leaves N - 2 more steps, which finish the
      frames before it.
    """

    def __init__(self, config: Config, w: Weights, placement: Placement) -> None:
        self.config = config
        self.codebooks, self.columns = config.codebooks, 1 + config.codebooks
        self.backbone = Decoder(
            DecoderConfig.read(config.backbone, config.context), w.under("body"), placement
        )
        self.bookkeeping = placement.kernels.bookkeeping()
        rope = self.backbone.rope
        rope.copy_(rope.to(placement.dtype))  # The model was trained with rounded angles.

        hidden = self.backbone.config.hidden
        text = (config.backbone["vocab_size"], hidden)
        audio = (config.codebooks * (config.codes + 2), hidden)
        words = w.on(placement.offload_device).take(
            "tied.embedding.text_embedding.weight", *text, dtype=placement.dtype
        )
        codes = w.take(
            "tied.embedding.modality_embeddings.0.embedding.weight", *audio, dtype=placement.dtype
        )
        self.embedding = placement.embedding(words, codes.chunk(config.codebooks))
        w.skip("tied.head.text_head.weight", *text)
        if config.tied:
            w.skip("tied.head.modality_heads.0.weight", *audio)
            head = codes
        else:
            head = w.take("tied.head.modality_heads.0.weight", *audio, dtype=placement.dtype)
        self.books = DelayedCodebooks(
            head.unflatten(0, (config.codebooks, -1)), config.codes, placement
        )
        self.delays = torch.arange(config.codebooks, dtype=torch.int32, device=placement.device)
        self.own_fields = [
            *self.books.fields,
            ("length", np.int32, ()),  # steps in all, or 0 until the end marker is sampled
        ]

    def embed(self, ids: Tensor, slot: Tensor, slots: Slots) -> Tensor:
        return self.embedding(ids)

    def sample(self, hidden: Tensor, slot: Tensor, slots: Slots) -> Outcome:
        config, n = self.config, self.codebooks
        sampled = self.books.sample(hidden, sampling_batch("main", slot, slots), slots)
        slot = slot.long()
        steps, length = slots["step"][slot] + 1, slots["length"][slot]  # this step included
        row = sampled.masked_fill_(self.delays >= steps[:, None], config.begin)
        ending = (row[:, 0] == config.end) & (steps > n) & (length == 0)
        length = torch.where(ending, steps + max(n - 2, 0), length)
        slots["length"][slot] = length
        frame = self.books.push(row, slot, slots)
        return Outcome(
            row=F.pad(row, (1, 0), value=NONE),
            codes=frame * (frame < config.codes),  # a stray marker is heard as code 0
            has_frame=steps >= n,
            done=steps == length,
        )


def load(
    source: Source,
    placement: Placement,
    codec_placement: Placement,
    open_weights: OpenWeights = Weights,
) -> Loaded:
    config, weights = Config.read(source), open_weights(source.folder, placement.device)
    codec = weights.under(CODEC)
    encoder = codec.on(placement.offload_device)
    loaded = Loaded(
        HiggsModel(config, weights, placement),
        HiggsCodec(read_codebooks(config, codec), codec, codec_placement),
        HiggsClipEncoder(read_codebooks(config, encoder), encoder),
        encoder.device,
    )
    weights.finish()
    return loaded
