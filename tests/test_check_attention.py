"""The self-check passes sound attention, and finds each kind of fault in it."""

import pytest
import torch

from torch_fp8 import attention_operators, verification

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def checks():
    return dict(verification.checks(CPU))


def faults(checks, operator):
    found = [run() for name, run in checks.items() if name.partition(",")[0] == operator]
    assert found
    return found


def spoil(monkeypatch, operator, change):
    sound = getattr(attention_operators, operator)
    monkeypatch.setattr(attention_operators, operator, lambda **x: change(sound, x))


@pytest.mark.parametrize(
    ("operator", "ignored"),
    [
        *(("attention", f"scale_{x}") for x in "qkv"),
        *(("attention", x) for x in ("softmax_scale", "window", "soft_cap", "sinks")),
        *(("attention", x) for x in ("key_starts", "key_lengths")),
        *(("paged_attention", f"scale_{x}") for x in "kv"),
        *(("append_to_cache", x) for x in ("scale_v", "k_cache_scale")),
    ],
)
def test_an_ignored_argument_is_found(checks, monkeypatch, operator, ignored):
    assert not any(faults(checks, operator))
    spoil(monkeypatch, operator, lambda sound, x: sound(**x | {ignored: None}))
    assert any(faults(checks, operator))


@pytest.mark.parametrize("operator", ["attention", "paged_attention"])
@pytest.mark.parametrize("error", [0.02, torch.nan])
def test_one_wrong_element_is_found(checks, monkeypatch, operator, error):
    def faulty(sound, x):
        out = sound(**x)
        out.view(-1)[-1] += error
        return out

    spoil(monkeypatch, operator, faulty)
    assert all(fault.startswith("1 of") for fault in faults(checks, operator))


def test_a_write_for_a_skipped_token_is_found(checks, monkeypatch):
    spoil(monkeypatch, "append_to_cache", lambda sound, x: sound(**x | {"slots": x["slots"].abs()}))
    assert "k_cache" in checks["append_to_cache"]()
