"""vLLM's own selection, loaders and layers of experts, on the plugin."""

import dataclasses

import oracle
import pytest
import torch
from oracle import BF16
from serving import card, weights
from serving.vllm_host import CONFIG, DYNAMIC, FORMATS, STATIC, Format, compressed, worker

import torch_fp8

# isort: split
from vllm.model_executor.layers.fused_moe import layer as factory
from vllm.model_executor.layers.fused_moe.oracle import fp8 as selection
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.v1.worker.workspace import init_workspace_manager

from torch_fp8.integrations.vllm import HOST, expert_selection

pytest_plugins = ["serving.vllm_log"]

EXPERTS, HIDDEN, WIDTH, TOKENS = 4, 384, 256, 9
NAMES = [
    name
    for name, form in FORMATS.items()
    if form.inputs and name not in ("modelopt_row", "modelopt_block")
]
SHARDS = {"w1": "w13", "w3": "w13", "w2": "w2"}

init_workspace_manager(weights.CPU)


def choose(form, top_k=2, width=WIDTH, **options):
    CONFIG.compilation_config.static_forward_context.clear()
    if options.get("activation", "").endswith("_no_mul"):
        options["ckpt_names"] = ("up_proj", "down_proj", None)
    runner = factory.FusedMoEFactory(
        EXPERTS, top_k, HIDDEN, width, quant_config=form.quant_config(), prefix="experts", **options
    )
    return runner.routed_experts


def is_ours(layer):
    return layer.quant_method.experts_cls.__name__ == "TorchFp8Experts"


def checkpoint(form):
    shapes = {"w1": (WIDTH, HIDDEN), "w3": (WIDTH, HIDDEN), "w2": (HIDDEN, WIDTH)}
    return [
        {shard: weights.weight(form.weights, *shapes[shard], shard == "w2") for shard in SHARDS}
        for _ in range(EXPERTS)
    ]


def build(form, experts, biases=None, **options):
    layer = choose(form, has_bias=biases is not None, **options)
    for index, expert in enumerate(experts):
        for shard, weight in expert.items():
            bias = {"bias": biases[index][shard]} if biases else {}
            for suffix, tensor in (form.tensors(weight) | bias).items():
                name = f"{SHARDS[shard]}_{suffix}"
                layer.weight_loader(getattr(layer, name), tensor, name, shard, index)
    layer.quant_method.process_weights_after_loading(layer)
    assert is_ours(layer)
    return layer


def results(form, x, experts, activation, part=slice(None), biases=None):
    """`part` is the hidden values that this rank holds."""
    # A dynamic scale is for the type of the device that `moe` really runs on, which is the CPU.
    dtype = card.NATIVE if form.inputs == STATIC else oracle.E4M3
    seen = weights.quantized(x, form.input_scaling(), dtype)
    static = 2 * STATIC if form.inputs == STATIC else 0.0
    return {
        index: weights.expert(
            seen,
            each["w1"].values()[part],
            each.get("w3", each["w1"]).values()[part],
            each["w2"].values()[:, part],
            activation,
            list(biases[index].values()) if biases else [None] * 3,
            static,
        )
        for index, each in enumerate(experts)
    }


def small_inputs():
    """The hidden values then stay within the range of the static scale."""
    return weights.inputs(TOKENS, HIDDEN) / 4


@pytest.mark.parametrize("name", NAMES)
def test_by_default_it_takes_only_the_emulated_ones(name):
    with worker("auto"):
        assert is_ours(choose(FORMATS[name])) == (FORMATS[name].inputs == "mx")


@pytest.mark.parametrize("name", ["fp8_static", "ct_row", "fp8_block"])
def test_by_default_it_takes_those_that_vllm_refuses(name, monkeypatch):
    monkeypatch.setattr(type(selection.current_platform), "supports_fp8", lambda *_: False)
    with worker("auto"):
        assert is_ours(choose(FORMATS[name]))
        with pytest.raises(NotImplementedError, match="No FP8 MoE backend"):
            choose(FORMATS[name], activation="relu2_no_mul")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("split", ["whole", "tensor_parallel", "expert_parallel"])
def test_experts(name, split, monkeypatch):
    form, x, (ids, shares) = FORMATS[name], small_inputs(), weights.routes(TOKENS, EXPERTS, 2)
    experts = checkpoint(form)
    monkeypatch.setattr(CONFIG.parallel_config, "enable_expert_parallel", split[0] == "e")
    with worker("all", *((0, 1) if split == "whole" else (1, 2))):
        y = build(form, experts).forward_modular(x, shares, ids)
    part = slice(WIDTH // 2 if split == "tensor_parallel" else 0, None)
    expected = results(form, x, experts, weights.swiglu(), part)
    if split == "expert_parallel":
        del expected[0], expected[1]
    oracle.assert_within(y, *weights.mixture(expected, ids, shares))


def test_batch_invariance_follows_vllms(monkeypatch):
    form, x, (ids, shares) = (
        FORMATS["fp8_dynamic"],
        small_inputs(),
        weights.routes(TOKENS, EXPERTS, 2),
    )
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with worker(), torch_fp8.batch_invariant(False):
        layer = build(form, checkpoint(form))
        assert torch_fp8._C.is_batch_invariant()
        y = layer.forward_modular(x, shares, ids)
        oracle.assert_same_bits(layer.forward_modular(x[:1], shares[:1], ids[:1]), y[:1])


ACTIVATIONS = {
    "limit": ({"swiglu_limit": 0.75}, weights.swiglu(0.75)),
    "gelu": ({"activation": "gelu"}, lambda gate, up: oracle.ACTIVATIONS["gelu"](gate) * up),
    "no_gate": ({"activation": "silu_no_mul"}, lambda gate, _: oracle.ACTIVATIONS["silu"](gate)),
    "offset": (
        {
            "activation": "swigluoai_uninterleave",
            "swiglu_limit": 1.5,
            "swiglu_alpha": 1.702,
            "swiglu_beta": 0.5,
        },
        weights.swiglu(1.5, 1.702, 0.5),
    ),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    form, (options, activation) = FORMATS["ct_row"], ACTIVATIONS[name]
    x, (ids, shares) = weights.inputs(TOKENS, HIDDEN), weights.routes(TOKENS, EXPERTS, 2)
    experts = checkpoint(form)
    for each in experts if name == "no_gate" else []:
        del each["w3"]
    with worker():
        y = build(form, experts, **options).forward_modular(x, shares, ids)
    oracle.assert_within(y, *weights.mixture(results(form, x, experts, activation), ids, shares))


def test_gpt_oss_has_biases_and_alternating_rows():
    form, x = FORMATS["quark_row"], weights.inputs(TOKENS, HIDDEN) * 2
    (ids, shares), experts = weights.routes(TOKENS, EXPERTS, 2), checkpoint(form)
    biases = [{s: torch.randn(len(w.codes)).to(BF16) for s, w in e.items()} for e in experts]
    expected = results(form, x, experts, weights.swiglu(7, 1.702, 1), biases=biases)

    def alternate(gate, up):
        return torch.stack([gate, up], 1).flatten(0, 1).chunk(2)

    for expert, bias in zip(experts, biases, strict=True):
        halves = map(alternate, expert["w1"], expert["w3"])
        expert["w1"], expert["w3"] = map(weights.Weight, *halves)
        bias["w1"], bias["w3"] = alternate(bias["w1"], bias["w3"])
    with worker():
        y = build(form, experts, biases, activation="swigluoai").forward_modular(x, shares, ids)
    oracle.assert_within(y, *weights.mixture(expected, ids, shares))


def test_llama_4_weights_the_inputs_once():
    form, x = FORMATS["ct_row"], weights.inputs(TOKENS, HIDDEN)
    (ids, shares), experts = weights.routes(TOKENS, EXPERTS, 1), checkpoint(form)
    with worker():
        layer = build(form, experts, top_k=1, apply_router_weight_on_input=True)
        y = layer.forward_modular(x, shares, ids)
    expected = results(form, x * shares.to(BF16), experts, weights.swiglu())
    oracle.assert_within(y, *weights.mixture(expected, ids, torch.ones_like(shares)))


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "relu2_no_mul"},
        {"activation": "swiglustep"},
        {"activation": "gelu", "swiglu_limit": 7.0},
        {"swiglu_beta": 1.0},
        {"activation": "swigluoai_uninterleave", "swiglu_limit": 7.0, "swiglu_alpha": 1.5},
        {"width": 192},
    ],
    ids=str,
)
def test_what_it_cannot_honour_stays_with_vllm(options):
    with worker():
        assert not is_ours(choose(FORMATS["fp8_block"], **options))


def test_so_does_a_shard_that_ends_inside_an_mx_block(log):
    with worker("all", 1, 2):
        assert not is_ours(choose(FORMATS["ct_mx"], width=96))
    assert "a shard of 48 rows in groups of 32" in log.text


def test_so_do_other_blocks_adapters_dispatchers_and_a_named_back_end():
    keys = quant_utils.kFp8StaticChannelSym, quant_utils.kFp8DynamicTokenSym
    with worker():
        form = Format("fp8", DYNAMIC | {"weight_block_size": [64, 64]}, "block", "1x128")
        assert not is_ours(choose(form))
        config = choose(FORMATS["ct_row"]).moe_config
        parallel = dataclasses.replace(
            config.moe_parallel_config,
            use_ep=True,
            dp_size=2,
            all2all_backend="deepep_high_throughput",
        )
        changes = {
            "is_lora_enabled": True,
            "moe_parallel_config": parallel,
            "moe_backend": "triton",
        }
        for field, value in changes.items():
            changed = dataclasses.replace(config, **{field: value})
            assert selection.select_fp8_moe_backend(changed, *keys)[1].__name__ == "TritonExperts"


def test_a_selector_with_another_result_is_left_alone(monkeypatch):
    monkeypatch.setattr(HOST, "_has_stepped_aside", False)
    with worker():
        config, later = choose(FORMATS["ct_mx"]).moe_config, ("backend", "experts", "more")
        assert expert_selection._select("mxfp8", lambda config: later, config) is later
    assert HOST._has_stepped_aside


def test_what_shows_only_later_is_refused_by_name():
    form, (ids, shares) = FORMATS["ct_row"], weights.routes(TOKENS, EXPERTS, 2)
    with worker():
        layer = build(form, checkpoint(form))
        layer.moe_config.has_bias = True
        with pytest.raises(ValueError, match="have biases"):
            layer.forward_modular(small_inputs(), shares, ids)
        layer.quant_method.moe_kernel.fused_experts.post_gemm2_hook = print
        with pytest.raises(ValueError, match="post_gemm2_hook"):
            layer.forward_modular(small_inputs(), shares, ids)

        inputs = {"strategy": "group", "group_size": 64, "dynamic": True}
        config = compressed({"strategy": "block", "block_structure": [64, 64]}, inputs)
        layer = choose(Format("compressed-tensors", config, "block", "1x128"))
        with pytest.raises(ValueError, match=r"blocks of \[64, 64\]"):
            layer.quant_method.process_weights_after_loading(layer)
