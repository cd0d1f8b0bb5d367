"""A language model's perplexity and cache memory, with transformers' cache and with Fp8Cache."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from torch_fp8 import devices
from torch_fp8.cli.common import print_table
from torch_fp8.integrations.transformers_attention import Fp8Cache

TEXT = Path(__file__).parent.parent / "examples/perplexity_text.txt"
STEP = 256
CACHES: dict[str, Callable[[Any], Any]] = {
    "sdpa": lambda model: DynamicCache(config=model.config),
    "torch_fp8": Fp8Cache,
}


def measure(model: Any, cache: Any, tokens: Tensor) -> tuple[float, float, Tensor]:
    """The perplexity, the cache's MiB, and the likeliest token at each place. The text is one
    sequence, fed in steps so that its earlier keys come from the cache."""
    loss, likeliest = 0.0, []
    for inputs, targets in zip(tokens[:-1].split(STEP), tokens[1:].split(STEP), strict=True):
        logits = model(inputs[None], cache=cache).logits[0].float()
        loss += F.cross_entropy(logits, targets, reduction="sum").item()
        likeliest.append(logits.argmax(1))
    nbytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    return math.exp(loss / (len(tokens) - 1)), nbytes / 2**20, torch.cat(likeliest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=2048, help="how much of the text to read")
    parser.add_argument("--device", help="by default the GPU, if there is one")
    options = parser.parse_args()
    device = devices.resolve(options.device)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    ids = AutoTokenizer.from_pretrained(options.model)(TEXT.read_text(encoding="utf-8")).input_ids
    tokens = torch.tensor(ids[: options.tokens + 1], device=device)

    print(f"{devices.describe(device)}, torch {torch.__version__}, {len(tokens) - 1} tokens")
    results = {}
    for implementation, cache_for in CACHES.items():
        model.set_attn_implementation(implementation)
        with torch.inference_mode():
            results[implementation] = measure(model, cache_for(model), tokens)
    rows = [
        (name, f"{perplexity:.3f}", mib, f"{(top == results['sdpa'][2]).float().mean():.1%}")
        for name, (perplexity, mib, top) in results.items()
    ]
    print_table(["attention", "perplexity", "cache, MiB", "same likeliest token"], rows)


if __name__ == "__main__":
    main()
