import json
import math
import re

import pytest
from processes import output_of, python


@pytest.mark.slow
def test_a_real_model_keeps_its_perplexity(tuning_folder):
    printed = output_of("examples/language_model.py", "--tokens", 12)

    def row(label):
        return map(
            float, re.search(rf"^{label}.*?  +([\d.]+) +([\d.]+)", printed, re.MULTILINE).groups()
        )

    assert int(re.search(r"\((\d+) tokens\)", printed)[1]) > 3000
    original, converted = row("perplexity")
    assert converted != original and abs(converted / original - 1) < 0.04
    original, converted = row("weight memory")
    assert converted < 0.65 * original
    assert "blue" in re.search(r"^FP8: .*", printed, re.MULTILINE)[0]
    assert list(tuning_folder.glob("*.json"))


@pytest.mark.slow
def test_the_checkpoint_example(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert "Thursday" in output_of("examples/checkpoint.py", model, tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size < 170e6


@pytest.mark.slow
def test_the_override_example():
    assert output_of("examples/unmodified_program.py").count("100.") == 15


@pytest.mark.slow
def test_training_in_fp8_ends_within_a_percent_of_bf16():
    sizes = ["--steps=40", "--batch=4", "--width=64", "--layers=1"]
    printed = output_of("examples/train_gpt.py", *sizes, "--scaling", "tensor", "row", "block")
    wide, *narrow = map(float, re.findall(r"loss ([\d.]+)", printed))
    assert len(narrow) == 3 and wide < 0.8 * math.log(256)
    assert all(loss != wide and abs(loss / wide - 1) < 0.01 for loss in narrow)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_model_benchmark_flags_a_regression(tmp_path):
    command = ["benchmarks/models.py", "--models=distilgpt2", "--scaling=row", "--iterations=1"]
    output_of(*command, "--json", path := tmp_path / "earlier.json")
    (result,) = (document := json.loads(path.read_text()))["results"]
    assert result["same_top_percent"] > 75 and result["divergence_millinats"] > 0
    result["divergence_millinats"] /= 2
    path.write_text(json.dumps(document))
    later = python(*command, "--compare", path)
    assert later.returncode == 1 and re.search(r"KL \+100%.*REGRESSION", later.stdout)


@pytest.mark.slow
def test_the_sweep_checks_and_times_every_form_with_the_worst_first():
    sizes = ["--rows=3", "--weight", 256, 256, "--rounds=1", "--device=cpu"]
    lines = output_of("benchmarks/sweep.py", "bf16*e4m3fn-", " mx", *sizes).splitlines()[2:]
    ratios, _, forms, *_ = zip(*(re.split(r"  +", line, maxsplit=3) for line in lines), strict=True)
    assert {"plain", "row-major b", "odd K", "gated", "list", "backward"} <= set(forms)
    assert {"groups along K", "gated to 1x128", "gated to mx", "a scaled by row"} <= set(forms)
    assert list(ratios) == sorted(ratios, key=float)


@pytest.mark.slow
def test_the_sweep_has_every_input_that_mxfp4_weights_take():
    sizes = ["--rows=3", "--weight", 32, 256, "--rounds=1", "--device=cpu"]
    printed = output_of("benchmarks/sweep.py", "plain", "*e2m1", *sizes)
    for kind in ("e2m1*e2m1->bf16 mx", "e4m3fn*e2m1->bf16 block", "e4m3fn*e2m1->bf16 mx"):
        assert kind in printed
