"""Measures what `--quantize int8` does to trained weights, which have outliers.

python benchmarks/int8_error.py

A small public language model reads the licence through motet's decoder, in float32 and in int8.
"""

import json
from dataclasses import replace
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from torch import Tensor

from motet.kernels.cpu.compiled import compiled
from motet.kernels.rows import Rows
from motet.kernels.suite import Kernels
from motet.models.checkpoint import Weights
from motet.models.layers.decoder import Decoder, DecoderConfig
from motet.models.placement import HOST, Placement

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 512


def logits(folder: Path, ids: Tensor, kernels: Kernels) -> Tensor:
    config = DecoderConfig.read(json.loads((folder / "config.json").read_text()), TOKENS)
    config = replace(config, head_norms=False)
    weights, placement = Weights(folder, HOST).under("model"), Placement(kernels=kernels)
    decoder = Decoder(config, weights, placement)
    table = weights.take("embed_tokens.weight", *weights.shape("embed_tokens.weight"))
    head = placement.linear(table, norm=decoder.norm.weight, rms_eps=config.eps)
    positions = torch.arange(TOKENS, dtype=torch.int32)
    cache = torch.zeros(config.layers, 1, *config.page_shape(TOKENS)).unbind()
    return head.read(decoder(table[ids], Rows(slots=positions * 0, positions=positions), cache))


@torch.inference_mode()
def main() -> None:
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    ids = torch.tensor(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids)
    ids = ids[:TOKENS]
    exact = logits(folder, ids, Kernels()).log_softmax(1)
    print(
        f"The model's perplexity is {torch.nn.functional.nll_loss(exact[:-1], ids[1:]).exp():.2f}."
    )
    for name, kernels in (("default", compiled()), ("int8", compiled(int8=True))):
        found = logits(folder, ids, kernels).log_softmax(1)
        divergence = (exact.exp() * (exact - found)).sum(1).mean()
        same = (exact.argmax(1) == found.argmax(1)).float().mean()
        print(f"{name}: KL divergence {divergence:.1e}, the same best token {same:.1%} of the time")


if __name__ == "__main__":
    main()
