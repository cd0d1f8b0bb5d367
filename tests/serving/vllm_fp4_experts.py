"""vLLM's own selection, loaders and layers of 4-bit experts, on the plugin."""

import contextlib

import oracle
import pytest
import torch
from oracle import BF16
from serving import weights
from serving.vllm_host import CONFIG, worker
from serving.vllm_narrow import FP4_FORMATS, Format, mxfp4

import torch_fp8

# isort: split
from vllm.model_executor.layers.fused_moe import layer as factory
from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as triton
from vllm.model_executor.layers.fused_moe.experts import ocp_mx_emulation_moe as emulation
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts
from vllm.v1.worker.workspace import init_workspace_manager

pytest_plugins = ["serving.vllm_log"]

EXPERTS, HIDDEN, WIDTH, TOKENS = 4, 160, 64, 9
FORMATS = FP4_FORMATS | {"mxfp4": Format("mxfp4", {}, mxfp4)}
GPT_OSS = Format("gpt_oss_mxfp4", {}, mxfp4)
GPT_OSS_LAYER = {
    "has_bias": True,
    "activation": "swigluoai",
    "routed_experts_cls": GptOssRoutedExperts,
}
SHARDS = {"w1": "w13", "w3": "w13", "w2": "w2"}

init_workspace_manager(weights.CPU)


@pytest.fixture(autouse=True)
def without_triton_kernels(monkeypatch):
    """vLLM's own MXFP4 experts need them, and whether they import depends on the machine."""
    monkeypatch.setattr(triton, "has_triton_kernels", lambda: False)


def choose(form, width=WIDTH, **options):
    CONFIG.compilation_config.static_forward_context.clear()
    runner = factory.FusedMoEFactory(
        EXPERTS, 2, HIDDEN, width, quant_config=form.quant_config(), prefix="experts", **options
    )
    return runner.routed_experts


def is_ours(layer):
    return layer.quant_method.experts_cls.__name__ == "TorchFp8Fp4Experts"


def checkpoint(name):
    """With NVFP4, each product of each expert has its own global scale."""

    def make(n, k, divisor):
        return FORMATS[name].make(n, k, **({"divisor": divisor} if "nvfp4" in name else {}))

    return [
        {
            "w1": make(WIDTH, HIDDEN, up),
            "w3": make(WIDTH, HIDDEN, up),
            "w2": make(HIDDEN, WIDTH, 7 + up),
        }
        for up in (20.0, 30.0, 40.0, 50.0)
    ]


def build(form, experts, **options):
    layer = choose(form, **options)
    for index, expert in enumerate(experts):
        for shard, part in expert.items():
            for suffix, tensor in part.tensors.items():
                name = f"{SHARDS[shard]}_{suffix}"
                layer.weight_loader(getattr(layer, name), tensor, name, shard, index)
    layer.quant_method.process_weights_after_loading(layer)
    assert is_ours(layer)
    return layer


def result(x, expert, activation, part=slice(None)):
    gate, up, down = (expert[shard].values for shard in SHARDS)
    return weights.expert(x.double(), gate[part], up[part], down[:, part], activation, fp8=False)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("split", ["whole", "tensor_parallel", "expert_parallel"])
def test_by_default_it_runs_the_experts_that_vllm_lacks_or_emulates(name, split, monkeypatch):
    x, (ids, shares) = weights.inputs(TOKENS, HIDDEN), weights.routes(TOKENS, EXPERTS, 2)
    experts = checkpoint(name)
    monkeypatch.setattr(emulation, "has_quark", lambda: split == "whole")
    monkeypatch.setattr(CONFIG.parallel_config, "enable_expert_parallel", split[0] == "e")
    with worker("auto", *((0, 1) if split == "whole" else (1, 2))):
        y = build(FORMATS[name], experts, swiglu_limit=1.5).forward_modular(x, shares, ids)
    part = slice(WIDTH // 2 if split == "tensor_parallel" else 0, None)
    local = range(EXPERTS // 2 if split == "expert_parallel" else 0, EXPERTS)
    expected = {each: result(x, experts[each], weights.swiglu(1.5), part) for each in local}
    oracle.assert_within(y, *weights.mixture(expected, ids, shares))


@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (0, 2), (1, 2)])
def test_gpt_oss(rank, ranks, monkeypatch):
    """Two ranks get 64 and 32 of its 96 hidden values, and only the first adds the last bias."""
    monkeypatch.setattr(CONFIG.model_config.hf_config, "model_type", "gpt_oss")
    x, (ids, shares) = 8 * weights.inputs(TOKENS, HIDDEN), weights.routes(TOKENS, EXPERTS, 2)
    part, expected = slice(None) if ranks == 1 else slice(64 * rank, 64 * rank + 64), {}
    with worker("all", rank, ranks):
        layer = choose(GPT_OSS, 96, **GPT_OSS_LAYER)
        for index in range(EXPERTS):
            both, down = mxfp4(2 * 96, HIDDEN), mxfp4(HIDDEN, 96)
            bias, last = torch.randn(2 * 96).to(BF16), torch.randn(HIDDEN).to(BF16)
            for shard, tensors in (
                ("w13", both.tensors | {"bias": bias}),
                ("w2", down.tensors | {"bias": last}),
            ):
                for suffix, tensor in tensors.items():
                    name = f"{shard}_{suffix}"
                    layer.weight_loader(
                        getattr(layer, name), tensor, name, f"gpt_oss_{shard}", index
                    )
            operands = both.values[0::2][part], both.values[1::2][part], down.values[:, part]
            biases = bias[0::2][part], bias[1::2][part], None if rank else last
            activation = weights.swiglu(7, 1.702, 1)
            expected[index] = weights.expert(x.double(), *operands, activation, biases, fp8=False)
        layer.quant_method.process_weights_after_loading(layer)
        y = layer.forward_modular(x, shares, ids)
    assert is_ours(layer)
    oracle.assert_within(y, *weights.mixture(expected, ids, shares))


@pytest.mark.parametrize("has_triton_kernels", [False, True])
def test_by_default_gpt_oss_keeps_vllms_kernel_where_there_is_one(has_triton_kernels, monkeypatch):
    monkeypatch.setattr(triton, "has_triton_kernels", lambda: has_triton_kernels)
    for mode, expected in (("auto", not has_triton_kernels), ("all", True)):
        with worker(mode):
            assert is_ours(choose(GPT_OSS, **GPT_OSS_LAYER)) == expected
            assert is_ours(choose(FORMATS["ct_mxfp4"]))  # That kernel lacks this activation.


def test_batch_invariance_follows_vllms(monkeypatch):
    x, (ids, shares) = weights.inputs(TOKENS, HIDDEN), weights.routes(TOKENS, EXPERTS, 2)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with worker("auto"), torch_fp8.batch_invariant(False):
        layer = build(FORMATS["mxfp4"], checkpoint("mxfp4"))
        assert torch_fp8._C.is_batch_invariant()
        y = layer.forward_modular(x, shares, ids)
        oracle.assert_same_bits(layer.forward_modular(x[:1], shares[:1], ids[:1]), y[:1])


def test_inputs_stay_wide_only_where_vllm_allows_it(monkeypatch):
    monkeypatch.setenv("VLLM_STRICT_QUANT_SCHEME", "1")
    monkeypatch.setattr(emulation, "has_quark", lambda: True)
    with worker():
        for name in ("mxfp4", "ct_nvfp4_only"):
            assert is_ours(build(FORMATS[name], checkpoint(name)))
        for name in ("ct_mxfp4", "quark_mxfp4", "modelopt_nvfp4"):
            assert not is_ours(choose(FORMATS[name]))


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("ct_mxfp4", {"width": 96}, "a shard of 48 rows in groups of 32"),
        ("ct_nvfp4", {"width": 48}, "a shard of 24 rows in groups of 16"),
        ("ct_nvfp4", {"activation": "swiglustep"}, "the activation swiglustep"),
    ],
)
def test_what_it_cannot_honour_stays_with_vllm(name, options, reason, log, monkeypatch):
    monkeypatch.setattr(emulation, "has_quark", lambda: True)
    with worker("all", 1, 2):
        assert not is_ours(choose(FORMATS[name], **options))
    assert f"leaves experts to vLLM, because it does not take {reason}" in log.text


def test_nvfp4_with_biases_is_not_taken(log):
    with worker(), contextlib.suppress(NotImplementedError):
        assert not is_ours(choose(FORMATS["ct_nvfp4"], has_bias=True))
    assert "NVFP4 experts with biases" in log.text


def test_nvfp4_in_other_groups_is_refused_on_loading():
    form = FORMATS["modelopt_nvfp4"]
    with worker():
        layer = choose(form._replace(config=form.config | {"group_size": 32}))
        with pytest.raises(ValueError, match="each 16 of a shard's 160 columns, but has 5"):
            layer.quant_method.process_weights_after_loading(layer)
