"""Tiny Hugging Face models with random weights."""

import pytest
import torch
import transformers

import torch_fp8

_SIZES = {
    "vocab_size": 64,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
_EXPERTS = {"num_experts_per_tok": 2}
_FAMILIES = {
    "llama": _SIZES,
    "gemma": _SIZES,
    "phi3": _SIZES,
    "mixtral": {**_SIZES, **_EXPERTS, "num_local_experts": 4},
    "qwen2_moe": {
        **_SIZES,
        **_EXPERTS,
        "num_experts": 4,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
    "glm4_moe": {
        **_SIZES,
        **_EXPERTS,
        "n_routed_experts": 4,
        "moe_intermediate_size": 128,
        "first_k_dense_replace": 0,
    },
    "gpt_oss": {**_SIZES, **_EXPERTS, "num_local_experts": 4},
    "gpt2": {"vocab_size": 64, "n_embd": 128, "n_layer": 1, "n_head": 2},
}
TOKENS = torch.arange(48).view(2, 24) * 7 % 64
# e4m3 rounds within 2^-4, and the errors of a few products in a row add as their squares do.
FP8_ERROR = 0.12
each_route = pytest.mark.parametrize("route", [torch_fp8.quantize_model, torch_fp8.convert])


def tiny(family, dtype=torch.float32, **fields):
    tokens = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **{**_FAMILIES[family], **tokens, **fields})
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.float().cpu()


def assert_near(actual, expected, share):
    """Every row's error is within a share of the row's length."""
    assert ((actual - expected).norm(dim=-1) <= share * expected.norm(dim=-1)).all()


def error_of(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def is_quantized(weight):
    return isinstance(weight, torch_fp8.ScaledTensor) or weight.itemsize == 1
