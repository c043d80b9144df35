"""MOSS-TTS's step. With three codebooks and the frames A, B and C, it writes these rows:

    text    start  speak  speak  delay  delay  delay  end  im_end
    cb 0    .      A0     B0     C0     .      .      .    .
    cb 1    .      .      A1     B1     C1     .      .    .
    cb 2    .      .      .      A2     B2     C2     .    .

The text channel's only choice is when to write the first `delay`. All else in it is forced, so
two rows of the text head are kept, out of 1.3 GB.
"""

import numpy as np
import torch
from torch import Tensor

from motet.kernels.reference.bookkeeping import Outcome
from motet.models.checkpoint import OpenWeights, Weights
from motet.models.layers.decoder import Decoder, DecoderConfig
from motet.models.layers.delay import DelayedCodebooks
from motet.models.model import Loaded, Model, sampling_batch
from motet.models.moss_tts.codec import load_codec
from motet.models.moss_tts.config import Config
from motet.models.placement import HOST, Placement
from motet.models.prompt import Prompt, Sampling
from motet.models.slots import Record, Slots
from motet.models.source import Source


class MossModel(Model):
    def __init__(self, config: Config, w: Weights, placement: Placement) -> None:
        self.codebooks, self.columns = config.codebooks, 1 + config.codebooks
        self._tokens, self._pad = tokens, pad = config.tokens, config.pad
        shape = DecoderConfig.read(config.backbone, config.context)
        self.backbone = Decoder(shape, w.under("language_model"), placement)
        self.bookkeeping = placement.kernels.bookkeeping()

        def table(name: str, entries: int, device: torch.device = placement.device) -> Tensor:
            return w.on(device).take(f"{name}.weight", entries, shape.hidden, dtype=placement.dtype)

        vocab, books = config.backbone["vocab_size"], range(self.codebooks)
        self._embedding = placement.embedding(
            table("language_model.embed_tokens", vocab, placement.offload_device),
            [table(f"emb_ext.{j}", pad + 1) for j in books],
        )
        heads = torch.stack([table(f"lm_heads.{j + 1}", pad + 1)[:pad] for j in books])
        self._books = DelayedCodebooks(heads, pad, placement)
        choices = sorted([tokens.speak, tokens.delay])  # a tie goes to the lower id
        text_head = table("lm_heads.0", vocab, HOST)[choices].to(placement.device)
        self._text_head = placement.linear(text_head, fp32_out=True)
        self._delay_choice = choices.index(tokens.delay)
        self._sampler = placement.kernels.sampler()

        ending = [tokens.speak, *[tokens.delay] * self.codebooks, tokens.end, tokens.im_end]
        self._ending = torch.tensor(ending, dtype=torch.int32, device=placement.device)
        self._lags = torch.arange(self.codebooks, dtype=torch.int32, device=placement.device)
        self.own_fields = [
            ("opened", np.int32, ()),  # the prompt's rows since the last `start`
            ("closed", np.int32, ()),  # the rows written since the first `delay`
            *self._books.fields,
        ]

    def admit(self, record: Record, prompt: Prompt, sampling: Sampling) -> None:
        super().admit(record, prompt, sampling)
        text, codes = prompt.rows[:, 0], prompt.rows[:, 1:]
        if text[-1] == self._tokens.speak:
            record["opened"] = len(text) - np.flatnonzero(text == self._tokens.start)[-1]
        silence = np.full((self.codebooks, self.codebooks), self._pad, np.int32)
        self._books.resume(record, np.concatenate([silence, codes]))

    def embed(self, ids: Tensor, slot: Tensor, slots: Slots) -> Tensor:
        return self._embedding(ids)

    def sample(self, hidden: Tensor, slot: Tensor, slots: Slots) -> Outcome:
        choice = self._sampler(
            self._text_head(hidden)[:, None], sampling_batch("secondary", slot, slots), 0
        )
        codes = self._books.sample(hidden, sampling_batch("main", slot, slots), slots, channel=1)

        slot = slot.long()
        step, closed = slots["step"][slot], slots["closed"][slot]
        age = slots["opened"][slot] + step
        silent = (self._lags >= age[:, None]) | (self._lags < closed[:, None])
        codes = codes.masked_fill_(silent, self._pad)
        frame = self._books.push(codes, slot, slots)

        closing = (closed > 0) | ((choice[:, 0] == self._delay_choice) & (step > 0))
        last = len(self._ending) - 1
        closed = (closed + closing).clamp_(max=last)
        slots["closed"][slot] = closed
        text = self._ending[closed].masked_fill_(age == 0, self._tokens.start)
        return Outcome(
            row=torch.cat([text[:, None], codes], dim=1),
            codes=frame,
            has_frame=frame[:, 0] != self._pad,
            done=closed == last,
        )


def load(
    source: Source,
    placement: Placement,
    codec_placement: Placement,
    open_weights: OpenWeights = Weights,
) -> Loaded:
    config = Config.read(source)
    weights = open_weights(source.folder, placement.device)
    model = MossModel(config, weights, placement)
    weights.finish()
    codec_weights = open_weights(config.codec.folder, codec_placement.device)
    codec, encoder = load_codec(config, codec_weights, codec_placement)
    return Loaded(model, codec, encoder, codec_placement.offload_device)
