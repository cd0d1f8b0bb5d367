"""The accuracy and speed of pretrained models in FP8, each against its unconverted self.

Text is examples/perplexity_text.txt, and pictures are crops of matplotlib's sample photograph.
"""

import argparse
import copy
import json
import wave
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import torch_fp8
from torch_fp8 import devices, files
from torch_fp8.cli import common
from torch_fp8.tuning import timing

TEXT = (Path(__file__).parent.parent / "examples/perplexity_text.txt").read_text()
MODES = ("tensor", "row", "block", "mx", "weight_only")
HEADER = {"version": 1, "kind": "torch_fp8 model benchmark"}
Inputs = dict[str, Tensor]


def text(name: str, model: Any, options: argparse.Namespace) -> Inputs:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(TEXT, return_tensors="pt", truncation=True, max_length=384).input_ids
    if tokenizer.mask_token_id is not None:
        tokens[:, 3::7] = tokenizer.mask_token_id
    return {"input_ids": tokens}


def pictures(name: str, model: Any, options: argparse.Namespace) -> Inputs:
    from matplotlib import cbook, image

    path = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    photo = torch.tensor(image.imread(path)).permute(2, 0, 1)[None] / 255
    spans = [(top, left, 512 - 2 * left) for top in (0, 88) for left in (0, 40, 80, 120)]
    crops = [
        F.interpolate(photo[..., y : y + size, x : x + size], 224, mode="area")
        for y, x, size in spans
    ]
    usual = json.loads(
        Path(transformers.utils.cached_file(name, "preprocessor_config.json")).read_bytes()
    )
    mean, deviation = (
        torch.tensor(usual[key])[:, None, None] for key in ("image_mean", "image_std")
    )
    return {"pixel_values": (torch.cat(crops) - mean) / deviation}


def sound(name: str, model: Any, options: argparse.Namespace) -> Inputs:
    """The decoder is given the original's own transcript."""
    if options.audio:
        with wave.open(str(options.audio)) as file:
            if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, 16000):
                raise ValueError(f"{options.audio} must be mono, 16 bits and 16 kHz")
            samples = np.frombuffer(file.readframes(30 * 16000), np.int16) / 32768
    else:
        samples = 0.1 * np.sin(np.linspace(0, 200, 80000) ** 2 / 2)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(samples, sampling_rate=16000, return_tensors="pt").input_features
    said = model.generate(
        features.to(model.device, model.dtype),
        language="en",
        max_new_tokens=64,
        return_dict_in_generate=True,
    )
    return {"input_features": features, "decoder_input_ids": said["sequences"]}


MODELS: dict[str, tuple[str, str, Callable[..., Inputs]]] = {
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM", text),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", text),
    "bert": ("google-bert/bert-base-uncased", "AutoModelForMaskedLM", text),
    "whisper": ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", sound),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification", pictures),
    "resnet": ("microsoft/resnet-50", "AutoModelForImageClassification", pictures),
}


@torch.inference_mode()
def measure(
    key: str, device: torch.device, options: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    name, kind, make_inputs = MODELS[key]
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    original = getattr(transformers, kind).from_pretrained(name, dtype=dtype).to(device).eval()
    inputs = {
        field: value.to(device, dtype if value.is_floating_point() else None)
        for field, value in make_inputs(name, original, options).items()
    }
    expected = original(**inputs).logits.float().log_softmax(-1)
    for mode in options.scaling:
        how: dict[str, Any] = {"weight_only": True} if mode == "weight_only" else {"scaling": mode}
        model = torch_fp8.convert(copy.deepcopy(original), **how, convolutions=key == "resnet")
        actual = model(**inputs).logits.float().log_softmax(-1)
        timers = [timing.Timer([partial(each, **inputs)], device) for each in (original, model)]
        before_us, after_us = timing.median_times_us(timers, options.iterations)
        yield {
            "model": key,
            "scaling": mode,
            "same_top_percent": 100
            * (actual.argmax(-1) == expected.argmax(-1)).float().mean().item(),
            "divergence_millinats": 1e3
            * (expected.exp() * (expected - actual)).sum(-1).mean().item(),
            "ms": after_us / 1e3,
            "speed_ratio": before_us / after_us,
        }


def make_parser() -> common.Parser:
    parser = common.Parser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    add("--scaling", nargs="+", choices=MODES, default=MODES)
    add(
        "--audio", type=Path, help="speech for Whisper, as 16 kHz mono WAV (default: a rising tone)"
    )
    add("--iterations", type=common.at_least(1), default=3)
    add("--device", help="default: the GPU, if there is one")
    add("--json", type=Path, help="write the results")
    add("--compare", type=Path, help="flag results that are worse than in an earlier --json")
    return parser


def _earlier_result(fields: dict[str, Any]) -> tuple[tuple[str, str], tuple[float, float]]:
    return (fields["model"], fields["scaling"]), (
        float(fields["divergence_millinats"]),
        float(fields["ms"]),
    )


@common.command(make_parser)
def main(options: argparse.Namespace) -> int:
    device = devices.resolve(options.device)
    earlier = (
        dict(files.read(options.compare, HEADER, "results", _earlier_result))
        if options.compare
        else {}
    )
    if options.compare and not earlier:
        raise ValueError(f"{options.compare} is missing or has no results")
    print(f"{devices.describe(device)}, torch {torch.__version__}")
    results = [result for key in options.models for result in measure(key, device, options)]
    rows, regressed = [], False
    for result in results:
        key, now = _earlier_result(result)
        changes = [new / old - 1 for new, old in zip(now, earlier.get(key, ()), strict=False)]
        worse = any(change > 0.1 for change in changes)
        regressed |= worse
        note = ", ".join(
            f"{what} {change:+.0%}" for what, change in zip(("KL", "time"), changes, strict=False)
        )
        rows.append((*result.values(), note + " REGRESSION" * worse))
    common.print_table(
        [
            "model",
            "scaling",
            "same top, %",
            "KL, millinats",
            "ms",
            "speed ratio",
            "change" * bool(earlier),
        ],
        rows,
    )
    if options.json:
        with files.updating(options.json):
            files.write(options.json, HEADER, "results", results)
    return int(regressed)


if __name__ == "__main__":
    raise SystemExit(main())
