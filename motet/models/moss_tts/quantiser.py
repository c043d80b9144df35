"""The residual quantiser between the halves of MOSS's codec. It is always in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from motet.models.checkpoint import Weights
from motet.models.moss_tts.config import QuantiserConfig


class Projection:
    """A weight-normed convolution of one tap. It is the identity if the width does not change."""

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
        """Find the entry with the highest cosine similarity to each row."""
        return (self.narrow(x) @ F.normalize(self.entries).T).argmax(dim=1)


class Quantiser:
    """Quantises with the first `used` codebooks of the checkpoint."""

    def __init__(self, c: QuantiserConfig, w: Weights, used: int) -> None:
        self.enter = Projection(w.under("input_proj"), c.inputs, c.width)
        self.books = [Codebook(c, w.under(f"quantizers.{j}")) for j in range(c.codebooks)][:used]
        self.leave = Projection(w.under("output_proj"), c.width, c.outputs)

    def codes(self, latent: Tensor) -> Tensor:
        """Turn a latent [frames, inputs] into codes [frames, codebooks]."""
        rest, codes = self.enter(latent), []
        for book in self.books:
            codes.append(book.nearest(rest))
            rest = rest - book.widen(book.entries[codes[-1]])
        return torch.stack(codes, dim=1)

    def tables(self) -> list[Tensor]:
        """Return a table [codes, outputs] for each codebook. A latent sums one entry of each."""
        tables = [book.widen(book.entries) @ self.leave.weight.T for book in self.books]
        tables[0] += self.leave.bias
        return tables
