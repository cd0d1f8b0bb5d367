"""Quantises a language model as it loads, saves it in FP8, and generates from the saved copy.

python examples/checkpoint.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2-fp8
"""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_fp8
from torch_fp8.integrations.transformers import Fp8Config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name or a folder")
    parser.add_argument("folder", help="where to save it")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, quantization_config=Fp8Config())
    torch_fp8.save(model, options.folder)
    tokenizer.save_pretrained(options.folder)

    loaded = torch_fp8.load(options.folder)
    prompt = tokenizer("Monday, Tuesday, Wednesday,", return_tensors="pt").to(loaded.device)
    print(tokenizer.decode(loaded.generate(**prompt, max_new_tokens=8, do_sample=False)[0]))


if __name__ == "__main__":
    main()
