"""vLLM's own selection, loaders and layers of int4 and int8 experts, on the plugin."""

from functools import partial

import oracle
import pytest
import torch
from oracle import BF16
from serving import weights
from serving.vllm_host import CONFIG, lines_of, worker
from serving.vllm_narrow import FORMATS as LINEAR_FORMATS
from serving.vllm_narrow import Format, ct_packed, packed

from torch_fp8.integrations.vllm import HOST

# isort: split
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe import layer as factory
from vllm.model_executor.layers.fused_moe.oracle import int_wna16
from vllm.v1.worker.workspace import init_workspace_manager

pytest_plugins = ["serving.vllm_log"]

EXPERTS, HIDDEN, WIDTH, TOKENS = 4, 256, 256, 9
SHARDS = {"w1": "w13", "w3": "w13", "w2": "w2"}

init_workspace_manager(weights.CPU)


def gptq(group, bits=4):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": False}
    make = partial(packed, producer="gptq", group=group, bits=bits)
    return Format("auto_gptq", config | {"sym": True}, make)


_AWQ = LINEAR_FORMATS["awq"]
FORMATS = {
    "ct_int4": ct_packed(32),
    "ct_int4_points": ct_packed(64, has_points=True),
    "ct_int8": ct_packed(128, bits=8),
    "gptq": gptq(256),  # vLLM halves this group for two ranks.
    "gptq_int8": gptq(128, bits=8),
    "awq": _AWQ._replace(config=_AWQ.config | {"quant_method": "awq"}),
}


def choose(form, hidden=HIDDEN, width=WIDTH, **options):
    CONFIG.compilation_config.static_forward_context.clear()
    runner = factory.FusedMoEFactory(
        EXPERTS, 2, hidden, width, quant_config=form.quant_config(), prefix="experts", **options
    )
    return runner.routed_experts


def is_ours(layer):
    return layer.quant_method.experts_cls.__name__ == "TorchFp8IntegerExperts"


def load(layer, experts):
    parallel_state.get_tp_group().device = weights.CPU
    for index, expert in enumerate(experts):
        for shard, part in expert.items():
            for suffix, tensor in part.items():
                parameter = getattr(layer, name := f"{SHARDS[shard]}_{suffix}")
                parameter.weight_loader(parameter, tensor.contiguous(), name, shard, index)
    layer.quant_method.process_weights_after_loading(layer)


def checkpoint(form):
    shapes = {"w1": (WIDTH, HIDDEN), "w3": (WIDTH, HIDDEN), "w2": (HIDDEN, WIDTH)}
    experts = [{shard: form.make(*shapes[shard]) for shard in SHARDS} for _ in range(EXPERTS)]
    tensors = [{shard: each[shard].tensors for shard in SHARDS} for each in experts]
    return tensors, [[each[shard].values for shard in SHARDS] for each in experts]


@pytest.mark.parametrize(
    ("name", "split"),
    [
        *((name, split) for name in FORMATS for split in ("whole", "tensor_parallel")),
        ("ct_int4_points", "expert_parallel"),
        ("gptq_int8", "expert_parallel"),
    ],
)
def test_experts(name, split, monkeypatch, log):
    x, (ids, shares) = weights.inputs(TOKENS, HIDDEN), weights.routes(TOKENS, EXPERTS, 2)
    tensors, values = checkpoint(FORMATS[name])
    monkeypatch.setattr(CONFIG.parallel_config, "enable_expert_parallel", split[0] == "e")
    with worker("all", *((0, 1) if split == "whole" else (1, 2))):
        load(layer := choose(FORMATS[name], swiglu_limit=1.5), tensors)
        y = layer.forward_modular(x, shares, ids)
    part, expected = slice(WIDTH // 2 if split == "tensor_parallel" else 0, None), {}
    for each in range(EXPERTS // 2 if split == "expert_parallel" else 0, EXPERTS):
        gate, up, down = values[each]
        operands = gate[part], up[part], down[:, part]
        expected[each] = weights.expert(x.double(), *operands, weights.swiglu(1.5), fp8=False)
    oracle.assert_within(y, *weights.mixture(expected, ids, shares))
    assert f"runs the experts with int{8 if 'int8' in name else 4} weight scales" in log.text


def test_biases():
    x, (ids, shares) = weights.inputs(TOKENS, HIDDEN), weights.routes(TOKENS, EXPERTS, 2)
    (tensors, values), expected = checkpoint(FORMATS["ct_int4"]), {}
    biases = torch.randn(EXPERTS, 3, WIDTH).to(BF16)
    with worker():
        layer = choose(FORMATS["ct_int4"], has_bias=True)
        layer.w13_bias.copy_(biases[:, :2].flatten(1))
        layer.w2_bias.copy_(biases[:, 2])
        load(layer, tensors)
        y = layer.forward_modular(x, shares, ids)
    for each in range(EXPERTS):
        operands = *values[each], weights.swiglu(), biases[each]
        expected[each] = weights.expert(x.double(), *operands, fp8=False)
    oracle.assert_within(y, *weights.mixture(expected, ids, shares))


def test_by_default_vllm_keeps_them_in_its_own_format(monkeypatch):
    with worker():
        assert is_ours(choose(FORMATS["ct_int8"]))  # The loaders are wrapped from here on.
    with worker("auto"):
        assert not any(is_ours(choose(form)) for form in FORMATS.values())
        load(layer := choose(FORMATS["ct_int8"]), checkpoint(FORMATS["ct_int8"])[0])
        assert (layer.w13_weight.dtype, layer.w13_weight_scale.dtype) == (torch.uint8, BF16)
        monkeypatch.setattr(int_wna16, "_get_priority_backends", list)
        assert is_ours(choose(FORMATS["awq"]))


@pytest.mark.parametrize(
    ("form", "options", "reason"),
    [
        (ct_packed(96), {"hidden": 192, "width": 192}, "int4 groups of 96"),
        (ct_packed(64, bits=8), {}, "int8 groups of 64"),
        (FORMATS["gptq_int8"], {"width": 128}, "a shard of 64 rows in groups of 128"),
        (FORMATS["gptq_int8"], {"hidden": 192}, "a hidden size of 192"),
        (LINEAR_FORMATS["quark_int4"], {}, "integer weights of QuarkConfig"),
    ],
)
def test_what_it_cannot_honour_stays_with_vllm(form, options, reason, log):
    with worker("all", 1, 2):
        assert not is_ours(choose(form, **options))
    assert f"leaves experts to vLLM, because it does not take {reason}" in log.text


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"num_bits": 8, "symmetric": False}, "int8 weights with zero points"),
        ({"num_bits": 2}, "int2 weights"),
        ({"actorder": "group"}, "reordered activations"),
    ],
)
def test_vllms_refusal_stands_for_what_neither_can_run(changes, reason, log, monkeypatch):
    with worker():
        method = choose(FORMATS["ct_int8"]).quant_method
        scheme = method.weight_quant.model_copy(update=changes)
        monkeypatch.setattr(int_wna16, "_get_priority_backends", list)
        with pytest.raises(NotImplementedError):
            int_wna16.select_wna16_moe_backend(
                method.moe, None, scheme, not scheme.symmetric, False
            )
    assert f"does not take {reason}" in log.text


def test_with_other_loaders_it_steps_aside(log, monkeypatch):
    from torch_fp8.integrations.vllm import integer_experts

    monkeypatch.setattr(HOST, "_has_stepped_aside", False)
    monkeypatch.setattr(integer_experts, "_hook_loading", integer_experts._hook_loading.__wrapped__)
    monkeypatch.setattr(int_wna16, "convert_to_wna16_moe_kernel_format", lambda g_idx: None)
    with worker():
        assert not is_ours(choose(FORMATS["gptq"]))
    (line,) = lines_of(log)
    assert "steps aside" in line and "takes g_idx" in line
