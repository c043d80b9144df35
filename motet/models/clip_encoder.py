"""The interface of a family's clip encoder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from motet.models.prompt import EncodedClip, Ids, Samples

Part: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""A part takes float32 samples [size] and the clip's length (an int32 scalar), and returns an int32
tensor."""


class ClipEncoder(ABC):
    """Turns a clip into what a prompt needs of it. It always runs in float32.

    The work is done by `parts`, which do not depend on each other and may run at the same time.
    A part gives the same result however many zeros follow the clip, and never copies a value to
    the host. So a few CUDA graphs serve clips of every length.
    """

    device: torch.device
    parts: Sequence[Part]

    @abstractmethod
    def assemble(self, outputs: Sequence[Ids], length: int) -> EncodedClip:
        """Cut the parts' outputs to a clip of `length` samples. The result may be a view."""

    def __call__(self, samples: Samples) -> EncodedClip:
        """Encode a clip at its own length, and wait for the result."""
        clip = torch.tensor(samples, device=self.device)
        outputs = [part(clip, whole_length(clip)).cpu().numpy() for part in self.parts]
        return self.assemble(outputs, len(samples))


def whole_length(samples: Tensor) -> Tensor:
    """Give the `length` of a clip that has no zeros added."""
    return torch.tensor(len(samples), dtype=torch.int32, device=samples.device)
