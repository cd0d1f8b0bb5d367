"""A language model's perplexity and memory with each scaling.

Perplexity is taken as in examples/language_model.py: in windows of 512 tokens over
examples/perplexity_text.txt.
"""

import argparse
import copy
import runpy
from pathlib import Path

import torch
import transformers

import torch_fp8
from torch_fp8 import devices
from torch_fp8.cli import common
from torch_fp8.nn import report
from torch_fp8.recipes import WEIGHT_LAYOUTS

EXAMPLES = Path(__file__).parent.parent / "examples"
WEIGHT_ONLY = "+weight_only"
MODES = ("bf16", *WEIGHT_LAYOUTS, f"row{WEIGHT_ONLY}", f"int8{WEIGHT_ONLY}")


def make_parser() -> common.Parser:
    parser = common.Parser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scaling", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--device", help="default: the GPU, if there is one")
    return parser


@common.command(make_parser)
def main(options: argparse.Namespace) -> int:
    perplexity = runpy.run_path(str(EXAMPLES / "language_model.py"))["perplexity"]
    device = devices.resolve(options.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    text = (EXAMPLES / "perplexity_text.txt").read_text()
    tokens = tokenizer(text, return_tensors="pt").input_ids[0].to(device)
    wide = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.bfloat16, device_map=device
    )
    print(f"{devices.describe(device)}, torch {torch.__version__}, {len(tokens)} tokens")
    rows = []
    for mode in options.scaling:
        model = copy.deepcopy(wide)
        if mode != "bf16":
            scaling = mode.removesuffix(WEIGHT_ONLY)
            torch_fp8.quantize_model(model, scaling, scaling != mode, verbose=False)
        with torch.inference_mode():
            rows.append(
                (mode, f"{perplexity(model, tokens):.2f}", f"{report.memory_of(model) / 2**20:.0f}")
            )
    common.print_table(["scaling", "perplexity", "MiB"], rows)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
