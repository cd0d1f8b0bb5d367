"""Quantises a language model, tunes its shapes, and compares it with the original."""

import argparse
import copy
import math
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from rich.progress import track
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_fp8
from torch_fp8 import devices
from torch_fp8.cli.common import print_table
from torch_fp8.nn.report import memory_of
from torch_fp8.recipes import LAYER_RECIPES, WEIGHT_LAYOUTS
from torch_fp8.tuning import search, session, workloads
from torch_fp8.tuning.problem import Problem
from torch_fp8.tuning.steering import observe

TEXT = Path(__file__).with_name("perplexity_text.txt")
WINDOW = 512


def perplexity(model: Any, tokens: torch.Tensor) -> float:
    loss, count = 0.0, 0
    for window in tokens.split(WINDOW):
        logits = model(window[None], use_cache=False).logits[0, :-1].float()
        loss += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
        count += len(logits)
    return math.exp(loss / count)


def generate(model: Any, tokenizer: Any, prompt: Any, count: int) -> tuple[str, float]:
    """The text, and the tokens per second of the faster of two runs."""
    options = {
        "do_sample": False,
        "min_new_tokens": count,
        "max_new_tokens": count,
        "pad_token_id": tokenizer.eos_token_id,
    }
    seconds = math.inf
    for _ in range(2):
        start = time.perf_counter()
        tokens = model.generate(**prompt, **options)[0, -count:].tolist()
        seconds = min(seconds, time.perf_counter() - start)
    return tokenizer.decode(tokens, skip_special_tokens=True), count / seconds


def products(model: Any, token: torch.Tensor) -> list[Problem]:
    """What the model multiplies as it generates, and as it reads a window."""
    seen = [each.problem for each in observe(lambda: model(token, use_cache=False))]
    return workloads.costliest_first(Counter(p._replace(m=m) for p in seen for m in (1, WINDOW)))


def fastest_wide_dtype(device: torch.device) -> torch.dtype:
    """bf16, unless this is a CPU on which torch multiplies it much more slowly than fp32."""
    return (
        torch.bfloat16
        if device.type != "cpu" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
        else torch.float32
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--scaling", default="row", choices=list(WEIGHT_LAYOUTS))
    parser.add_argument("--device", help="default: the GPU, if there is one")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=48, help="how many to generate")
    options = parser.parse_args()
    try:
        device = devices.resolve(options.device)
        if options.tokens < 1:
            raise ValueError("--tokens must be at least 1")
        dtype = fastest_wide_dtype(device)
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        original = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    print(f"{options.model} on {devices.describe(device)}")

    quantized = torch_fp8.quantize_model(copy.deepcopy(original), options.scaling)
    problems = products(quantized, torch.zeros(1, 1, dtype=torch.long, device=device))
    outcomes = session.tune_all(problems, [device], session.Settings(search.Budget(trials=8)))
    for outcome in track(outcomes, "Tuning", len(problems), transient=True):
        if entry := outcome.entry:
            print(f"Tuned {entry.problem}: {entry.time_us:.1f} us with {entry.config.kernel}")
        else:
            print(f"{outcome.problem} was not tuned: {outcome.failure}")

    chat = [{"role": "user", "content": options.prompt}]
    text = (
        tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        if tokenizer.chat_template
        else options.prompt
    )
    prompt = tokenizer(text, return_tensors="pt").to(device)
    tokens = tokenizer(TEXT.read_text(), return_tensors="pt", verbose=False).input_ids[0].to(device)
    label = "FP8" if options.scaling in LAYER_RECIPES else options.scaling
    columns = []
    for name, model in (("Original", original), (label, quantized)):
        with torch.inference_mode():
            answer, speed = generate(model, tokenizer, prompt, options.tokens)
            print(f"\n{name}: {answer}", flush=True)
            columns.append((perplexity(model, tokens), memory_of(model) / 2**20, speed))

    print()
    measures = [f"perplexity ({len(tokens)} tokens)", "weight memory, MiB", "tokens per second"]
    rows = [
        (measure, old, new, f"{new / old - 1:+.1%}")
        for measure, old, new in zip(measures, *columns, strict=True)
    ]
    print_table(["", f"original ({str(dtype).removeprefix('torch.')})", label, "change"], rows)


if __name__ == "__main__":
    main()
