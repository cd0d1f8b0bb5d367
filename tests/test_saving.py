"""`save` on wrapped models, in each family's layout, and over an earlier checkpoint."""

import itertools
import os
from contextlib import nullcontext
from pathlib import Path

import architectures
import pytest
import torch
import transformers
from architectures import output
from models import FP8_ERROR, each_route, error_of, logits, tiny

import torch_fp8


def test_a_compiled_model_is_saved_as_the_model_inside(tmp_path):
    model = torch_fp8.convert(tiny("llama"))
    expected = logits(model)
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    torch_fp8.save(torch.compile(model, backend="eager"), tmp_path)
    assert torch.equal(logits(torch_fp8.load(tmp_path, "cpu")), expected)


def test_whoever_can_read_the_config_can_read_the_weights(tmp_path):
    torch_fp8.save(torch_fp8.convert(tiny("llama")), tmp_path)
    (tmp_path / "usual").touch()
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["granitemoe", "mixtral", "gpt_oss", "llama4_text"])
def test_transformers_finds_the_experts(tmp_path, model_type):
    wide, inputs = architectures.build(model_type, tmp_path / "wide")
    expected = output(wide, inputs)
    are_joined = model_type in ("granitemoe", "gpt_oss")
    with pytest.warns(UserWarning, match="saved wide") if are_joined else nullcontext():
        torch_fp8.save(torch_fp8.quantize_model(wide), tmp_path)
    theirs, found = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(found.values())
    assert error_of(output(theirs, inputs), expected) < FP8_ERROR


@each_route
def test_save_warns_that_transformers_misreads_conv1d_layers(tmp_path, route):
    with pytest.warns(UserWarning, match=r"misreads Conv1D layers such as \S*c_attn"):
        torch_fp8.save(route(tiny("gpt2")), tmp_path)


def test_a_save_that_is_killed_at_any_step_leaves_no_mixture(tmp_path, monkeypatch):
    old, new = (torch_fp8.convert(tiny("llama")) for _ in range(2))
    replace, outcomes = Path.replace, []

    def look(*arguments):
        """Sees the folder as a kill before this move would leave it."""
        try:
            result = logits(torch_fp8.load(tmp_path, "cpu"))
            outcomes.append([torch.equal(result, logits(each)) for each in (old, new)])
        except FileNotFoundError as error:
            assert "config.json" in str(error)
            outcomes.append("error")
        return arguments and replace(*arguments)

    torch_fp8.save(old, tmp_path, "300KB")
    fsync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: fsync(file) if outcomes else look())
    monkeypatch.setattr(Path, "replace", look)
    torch_fp8.save(new, tmp_path, "300KB")
    look()
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert [key for key, _ in itertools.groupby(outcomes)] == [
        [True, False],
        "error",
        [False, True],
    ]


def test_a_save_that_fails_keeps_the_earlier_checkpoint(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    torch_fp8.save(old := torch_fp8.convert(tiny("llama")), tmp_path)
    files = sorted(tmp_path.iterdir())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        torch_fp8.save(torch_fp8.convert(tiny("llama")), tmp_path, "300KB")
    with pytest.raises(ValueError, match="no quantised linear layers"):
        torch_fp8.save(tiny("llama"), tmp_path)
    assert sorted(tmp_path.iterdir()) == files
    assert torch.equal(logits(torch_fp8.load(tmp_path, "cpu")), logits(old))


def test_an_index_that_outlived_its_shards_is_passed_over(tmp_path):
    model = torch_fp8.quantize_model(tiny("llama"))
    torch_fp8.save(model, tmp_path, "100KB")
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(torch_fp8.load(tmp_path, "cpu")), logits(model))


@pytest.mark.parametrize("size", [0, -1, None, "5", "5GiB", "0MB"])
def test_a_bad_shard_size_is_refused_before_anything_is_written(tmp_path, size):
    with pytest.raises(ValueError, match=f"max_shard_size is {size!r}"):
        torch_fp8.save(torch_fp8.convert(tiny("llama")), tmp_path / "model", size)
    assert not any(tmp_path.iterdir())


@each_route
@pytest.mark.parametrize("tokens", [64, 80])
def test_a_quantised_head_can_be_resized_and_saved(tmp_path, route, tokens):
    model = route(tiny("llama"), skip=[])
    expected = logits(model)
    model.resize_token_embeddings(tokens)
    result = logits(model)
    assert result.shape[-1] == tokens and error_of(result[..., :64], expected) < FP8_ERROR / 2
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(type(model).from_pretrained(tmp_path)), result)


def test_a_read_only_checkpoint_is_not_replaced(tmp_path):
    torch_fp8.save(model := torch_fp8.convert(tiny("llama")), tmp_path)
    (tmp_path / "model.safetensors").chmod(0o444)
    with pytest.raises(ValueError, match=r"model\.safetensors: it is read-only"):
        torch_fp8.save(torch_fp8.convert(tiny("gpt2")), tmp_path)
    assert torch.equal(logits(torch_fp8.load(tmp_path, "cpu")), logits(model))
