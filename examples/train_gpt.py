"""Trains a small GPT or Mixtral from one seed in bf16 and in FP8, and compares the losses.

The text is the language reference that ships with Python, read as bytes.
"""

import argparse
import copy
import math
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, GPT2Config, MixtralConfig, PretrainedConfig

import torch_fp8
from torch_fp8 import devices

CONTEXT = 128


def loss_of(model: torch.nn.Module, windows: Tensor) -> Tensor:
    with torch.autocast(windows.device.type, torch.bfloat16):
        logits = model(windows[:, :-1]).logits
    return F.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())


def train(model: torch.nn.Module, text: Tensor, steps: int, batch: int) -> Iterator[int]:
    """Yields the number of steps done, after each."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min(10 * (step + 1) / steps, math.cos(math.pi / 2 * step / steps) ** 2),
    )
    windows, order = text.unfold(0, CONTEXT + 1, 1), torch.Generator().manual_seed(0)
    batches = torch.randint(len(windows), (steps, batch), generator=order).to(text.device)
    for done, starts in enumerate(batches, 1):
        loss_of(model, windows[starts]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        yield done


def config_for(options: argparse.Namespace) -> PretrainedConfig:
    sizes = {
        "vocab_size": 256,
        "max_position_embeddings": CONTEXT,
        "hidden_size": options.width,
        "num_hidden_layers": options.layers,
        "num_attention_heads": options.width // 64,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    if not options.experts:
        return GPT2Config(**sizes)
    return MixtralConfig(
        **sizes,
        num_key_value_heads=1,
        intermediate_size=options.width,
        num_local_experts=options.experts,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--scaling", nargs="+", default=["row"], choices=["tensor", "row", "block", "mx"])
    add("--steps", type=int, default=600)
    add("--batch", type=int, default=64, help="windows of 128 bytes in a step")
    add("--width", type=int, default=256, help="a multiple of 64")
    add("--layers", type=int, default=4)
    add("--experts", type=int, default=0, help="train a Mixtral, in which a token has two of them")
    add("--curve", type=int, default=1, help="print the held-out loss this many times")
    add("--device", help="default: the GPU, if there is one")
    options = parser.parse_args()
    device = devices.resolve(options.device)

    text = torch.tensor(list("".join(dict.fromkeys(topics.values())).encode()), device=device)
    held_out, text = (
        text[: 4 * options.batch * CONTEXT + 1],
        text[4 * options.batch * CONTEXT + 1 :],
    )
    torch.manual_seed(0)
    start = AutoModelForCausalLM.from_config(config_for(options))
    start.to(device).eval()  # Which turns dropout off.

    losses: dict[int, float] = {}  # Of bf16, by step.
    for scaling in ("bf16", *options.scaling):
        model = copy.deepcopy(start)
        if scaling != "bf16":
            torch_fp8.convert(model, scaling, training=True)
        for done in train(model, text, options.steps, options.batch):
            if done * options.curve % options.steps >= options.curve:
                continue
            with torch.no_grad():
                loss = loss_of(model, held_out.unfold(0, CONTEXT + 1, CONTEXT)).item()
            change = loss / losses.setdefault(done, loss) - 1
            step = f" after {done} steps" * (done < options.steps)
            print(f"{scaling}: held-out loss {loss:.4f} ({change:+.2%}){step}")


if __name__ == "__main__":
    main()
