"""Saving and loading ten times the layers or experts takes about ten times the work, and the
memory beyond the quantised model's own does not grow with the layers."""

import sys
import weakref

import pytest
import torch
from models import logits, tiny
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

import torch_fp8
from torch_fp8.integrations.transformers import Fp8Config
from torch_fp8.nn.report import memory_of


class Peak(TorchDispatchMode):
    """The most bytes alive at once in tensors that operators made."""

    def __init__(self):
        super().__init__()
        self.alive = self.most = 0

    def count(self, size):
        self.alive += size
        self.most = max(self.most, self.alive)

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if types and types != (torch.Tensor,):
            return NotImplemented  # The operators that a ScaledTensor runs come back here.
        result = operator(*arguments, **(keywords or {}))
        is_new = not any(each.alias_info for each in operator._schema.returns)
        for tensor in tree_leaves(result):
            if is_new and isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                storage = tensor.untyped_storage()
                self.count(storage.nbytes())
                weakref.finalize(storage, self.count, -storage.nbytes())
        return result


def steps(folder, **fields):
    """Each is to be run once, in order."""
    tiny("mixtral", torch.bfloat16, **fields).save_pretrained(folder / "wide")
    config, made = Fp8Config(verbose=False), []

    def quantize():
        made.append(
            AutoModelForCausalLM.from_pretrained(folder / "wide", quantization_config=config)
        )

    def save():
        torch_fp8.save(made[0], folder / "saved", "200KB")

    return made, [quantize, save, lambda: made.append(torch_fp8.load(folder / "saved", "cpu"))]


def test_no_step_holds_a_second_model(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # A mode sees only its own thread.
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 12}
    made, calls = steps(tmp_path, **sizes)
    peaks = []
    for call in calls:
        with Peak() as peak:
            call()
        peaks.append(peak.most / memory_of(made[0]))
    assert 0 < peaks[1] < 0.3 and all(0.9 < peaks[i] < 1.4 for i in (0, 2)), peaks
    assert torch.equal(*map(logits, made))


def calls_in(step):
    """Unlike a time, this does not depend on what else the machine does."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += 1

    earlier = sys.getprofile()
    sys.setprofile(note)
    try:
        step()
    finally:
        sys.setprofile(earlier)
    return count


@pytest.mark.parametrize("field", ["num_hidden_layers", "num_local_experts"])
def test_the_work_grows_in_step(tmp_path, field):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "num_local_experts": 2}
    counts = [
        list(map(calls_in, steps(tmp_path / str(run), **sizes | {field: size})[1]))
        for run, size in enumerate((2, 2, 20))  # The first run imports and fills caches.
    ]
    assert all(large < 11 * small for small, large in zip(*counts[1:], strict=True)), counts
