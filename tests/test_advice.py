"""`explain` says what keeps a call off the fastest path. Nothing is computed, so sizes are real."""

import pytest
import torch
from conftest import GPU, serve_cpu_tensors_with
from oracle import BF16, E4M3, E5M2, FP32

import torch_fp8
from torch_fp8 import explain
from torch_fp8.devices import target_of
from torch_fp8.formats import DTYPES
from torch_fp8.recipes import RECIPES
from torch_fp8.tuning import advice
from torch_fp8.tuning.problem import Problem


@pytest.fixture(params=[pytest.param("gfx942", marks=pytest.mark.simulated), GPU])
def card(request):
    if request.param == "gpu":
        return torch.device("cuda")
    serve_cpu_tensors_with(request.param)
    return torch.device("cpu")


def operands(device, m=4096, k=4096, a=None, b=None, scaling="row", n=4096):
    native, recipe = DTYPES[target_of(device).native_type], RECIPES[scaling]
    x, w = (
        torch.empty(rows, k, dtype=dtype or native, device=device)
        for rows, dtype in ((m, a), (n, b))
    )
    scale_x, scale_w = (
        torch.empty(layout.scale_shape(each.shape), dtype=layout.dtype, device=device)
        for each, layout in ((x, recipe.input), (w, recipe.weight))
    )
    return {"a": x, "b": w.t(), "scale_a": None if a == BF16 else scale_x, "scale_b": scale_w.t()}


def openings(arguments):
    return [" ".join(text.split()[:3]) for text in explain(**arguments).advice]


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
@pytest.mark.parametrize("m", [1, 4096])
def test_the_fastest_path_gets_none(card, m, scaling):
    explanation = explain(**operands(card, m, scaling=scaling))
    assert explanation.advice == () and "\n" not in str(explanation)


def test_each_copy_is_named_with_its_cause(card):
    plain = operands(card, scaling="block")
    shifted = plain["a"].new_empty(4096 * 4096 + 1)[1:].view(4096, 4096)
    for arguments, tensors, cause in [
        (operands(card, k=4100), ["a", "b"], "not a multiple of 16"),
        (plain | {"a": plain["a"].t()}, ["a"], "does not run along K"),
        (plain | {"a": shifted}, ["a"], "16 bytes"),
        (plain | {"scale_b": plain["scale_b"].bfloat16()}, ["scale_b"], "float32"),
    ]:
        explanation = explain(**arguments)
        assert openings(arguments) == [f"{name} is copied" for name in tensors]
        assert all(cause in text and text in str(explanation) for text in explanation.advice)


def test_an_out_that_takes_no_whole_vectors_is_named(card):
    plain = operands(card, m=64)
    wider = torch.empty(64, 2 * 4096 + 8, dtype=BF16, device=card)
    for out, cause in [
        (wider.new_empty(4096, 64).t(), "does not run along N"),
        (wider[:, : 2 * 4096 : 2], "does not run along N"),
        (wider[:, 1:4097], "16 bytes"),
        (wider.new_empty(64, 4097)[:, :4096], "16 bytes"),
    ]:
        (text,) = explain(**plain, out=out).advice
        assert text.startswith("out takes slower stores") and cause in text
        epilogue = (None, None, "none", None, 1.0, 1.0, None, False)
        assert explain(*plain.values(), *epilogue, out).advice == (text,)
    assert explain(**plain, out=wider[:, 8:4104]).advice == ()
    assert explain(**operands(card, m=1), out=wider.new_empty(1, 4097)[:, :4096]).advice == ()


def test_a_row_major_b_is_copied_only_for_many_rows(card):
    for m, is_copied in [(1, False), (4096, True)]:
        arguments = operands(card, m)
        found = openings(arguments | {"b": arguments["b"].contiguous()})
        assert ("b is copied" in found) == is_copied and len(found) <= 1


def test_only_the_changes_that_matter_are_advised(card):
    assert openings(operands(card, scaling="mx")) == ["Scales this fine"]
    assert openings(operands(card, a=BF16, b=E4M3))[0] == "a is bf16."
    assert "a is bf16." not in openings(operands(card, m=1, a=BF16, b=E4M3))
    both = operands(card, a=E5M2, b=E5M2, scaling="mx")
    assert openings(both)[-1] == "Scales this fine"
    assert target_of(card).native_type in explain(**operands(card, b=E5M2, a=E5M2)).advice[0]


def test_quantising_a_is_advised_only_where_it_repays_its_own_time(card):
    assert openings(operands(card, m=16384, n=128, a=BF16)) == []


def test_a_change_that_loses_time_hides_no_other(hopper):
    few_rows = operands(hopper, m=1, n=2048, k=2048, a=BF16, scaling="mx")
    assert openings(few_rows) == ["Scales this fine"]


def test_a_change_that_loses_time_hides_no_other_on_any_card(card, monkeypatch):
    def candidates(_, problem):
        """Coarser scales save 1 us, and quantising a saves nothing and costs its own launch."""
        return [(None, 3.0 if problem.scaling == "mx" else 2.0)]

    monkeypatch.setattr(advice._C, "device_candidates", candidates)
    problem = Problem(1, 2048, 2048, "bf16", target_of(card).native_type, scaling="mx")
    (text,) = advice.on_kernel(problem, card)
    assert text.startswith("Scales this fine")


def test_a_gate_that_ends_within_a_block_is_named(card):
    assert explain(**operands(card, scaling="block"), gated=True).advice == ()
    (text,) = explain(**operands(card, scaling="block", n=2 * 1984), gated=True).advice
    assert "N a multiple of 128" in text


def test_batch_invariance_is_named_where_it_costs(card):
    with torch_fp8.batch_invariant():
        found = [openings(operands(card, m, k=16384)) for m in (1, 4096)]
    assert ["Batch invariance rules"] in found


def test_a_cpu_has_one_path():
    arguments = operands("cpu", k=4100, a=E5M2, b=E5M2, scaling="mx")
    assert explain(**arguments, out_dtype=FP32).advice == ()
    assert explain(**arguments, out=torch.empty(4096, 4096).t()).advice == ()
    assert explain(**operands("cpu", a=BF16)).advice == ()
