"""The residual quantiser between the halves of MOSS's codec. It is always in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from motet.models.checkpoint import Weights
from motet.models.moss_tts.config import QuantiserConfig


class Projection:
    """A weight-normed convolution of one tap. The checkpoint has none that keeps the width."""

    def __init__(self, w: Weights, inputs: int, outputs: int) -> None:
        if inputs == outputs:
            self.weight = torch.eye(inputs, device=w.device)
            self.bias = torch.zeros(inputs, device=w.device)
        else:
            length = w.take("parametrizations.weight.original0", outputs, 1, 1)
            direction = w.take("parametrizations.weight.original1", outputs, inputs, 1)
            self.weight = (length * F.normalize(direction, dim=1))[..., 0]
            self.bias = w.take("bias", outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Codebook:
    def __init__(self, c: QuantiserConfig, w: Weights) -> None:
        self.narrow = Projection(w.under("in_proj"), c.width, c.code_width)
        self.entries = w.take("codebook.weight", c.codes, c.code_width)
        self.widen = Projection(w.under("out_proj"), c.code_width, c.width)

    def nearest(self, x: Tensor) -> Tensor:
        """By cosine."""
        return (self.narrow(x) @ F.normalize(self.entries).T).argmax(dim=1)


class Quantiser:
    """Its first `used` codebooks."""

    def __init__(self, c: QuantiserConfig, w: Weights, used: int) -> None:
        self.enter = Projection(w.under("input_proj"), c.inputs, c.width)
        self.books = [Codebook(c, w.under(f"quantizers.{j}")) for j in range(c.codebooks)][:used]
        self.leave = Projection(w.under("output_proj"), c.width, c.outputs)

    def codes(self, latent: Tensor) -> Tensor:
        """[frames, inputs] to [frames, codebooks]."""
        rest, codes = self.enter(latent), []
        for book in self.books:
            codes.append(book.nearest(rest))
            rest = rest - book.widen(book.entries[codes[-1]])
        return torch.stack(codes, dim=1)

    def tables(self) -> list[Tensor]:
        """One [codes, outputs] for each codebook. A frame's latent is the sum of its entries."""
        tables = [book.widen(book.entries) @ self.leave.weight.T for book in self.books]
        tables[0] += self.leave.bias
        return tables
