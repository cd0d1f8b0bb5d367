"""vLLM's own selection, loaders and linear layers, on the plugin."""

import dataclasses

import oracle
import pytest
import torch
from oracle import BF16
from serving import card, weights
from serving.vllm_host import (
    DYNAMIC,
    FORMATS,
    HOST,
    PLACED,
    Format,
    compressed,
    is_ours,
    kernel_of,
    linear,
    worker,
)

import torch_fp8

# isort: split
from vllm import envs
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from vllm.ray import ray_env

pytest_plugins = ["serving.vllm_log"]

N, K = 256, 512  # vLLM pads rows of this length.
each_format = pytest.mark.parametrize("name", FORMATS)


def build(form, parts, bias=None, **options):
    """A layer joined from several weights is split by columns, and a single one by rows."""
    options = {
        "bias": bias is not None,
        "quant_config": form.quant_config(),
        "prefix": "proj",
    } | options
    if len(parts) == 1:
        layer = RowParallelLinear(K, N, **options)
    else:
        layer = MergedColumnParallelLinear(K, [N] * len(parts), **options)
    for index, part in enumerate(parts):
        shard = [index] if len(parts) > 1 else []
        for name, tensor in (form.tensors(part) | ({} if bias is None else {"bias": bias})).items():
            parameter = getattr(layer, name)
            parameter.weight_loader(parameter, tensor, *shard)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def choose(form):
    return RowParallelLinear(K, N, quant_config=form.quant_config(), prefix="proj")


def assert_right(y, x, w, form, bias=None):
    seen = weights.quantized(x, form.input_scaling(), card.NATIVE)
    assert y.dtype == BF16
    oracle.assert_within(y, *weights.linear(seen, w, bias))


def test_the_entry_point_finds_every_hook():
    assert HOST.mode == "auto" and not HOST._has_stepped_aside
    assert all(ours in PLACED[name] for name, ours in linear.LISTED.items())


@each_format
def test_by_default_it_takes_what_vllm_lacks_or_emulates(name):
    form = FORMATS[name]
    has_kernel = form.inputs == "1x128" or (card.HAS_FP8 and form.inputs not in (None, "mx"))
    with worker("auto"):
        assert is_ours(choose(form)) != has_kernel


@pytest.mark.parametrize("name", ["fp8_static", "ct_row", "ct_block_only"])
def test_without_it_vllm_refuses(name, monkeypatch):
    ours = ",".join(each.__name__ for each in linear.LISTED.values())
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", ours)
    with worker():
        if card.HAS_FP8 and FORMATS[name].inputs:
            assert not is_ours(choose(FORMATS[name]))
        else:
            with pytest.raises(ValueError, match="Failed to find a kernel"):
                choose(FORMATS[name])


@each_format
@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (1, 2)])
def test_a_joined_layer_split_by_columns(name, rank, ranks):
    form, x, bias = FORMATS[name], weights.inputs(6, K), torch.randn(N).to(BF16)
    parts = [weights.weight(form.weights, N, K) for _ in range(2)]
    with worker("all", rank, ranks):
        layer = build(form, parts, bias)
        y, _ = layer(x.view(2, 3, K))
        assert layer(x[:0])[0].shape == (0, 2 * N // ranks)
    assert is_ours(layer) and layer.weight.itemsize == 1
    w = torch.cat([part.values().chunk(ranks)[rank] for part in parts])
    assert_right(y.flatten(0, 1), x, w, form, bias.chunk(ranks)[rank].repeat(2))


@each_format
def test_a_layer_split_by_rows(name):
    form, x = FORMATS[name], weights.inputs(5, K).chunk(2, 1)[1]
    weight = weights.weight(form.weights, N, K)
    with worker("all", 1, 2):
        y, _ = build(form, [weight])(x)
    assert_right(y, x, weight.values().chunk(2, 1)[1], form)


@pytest.mark.parametrize("name", ["fp8_static", "fp8_block"])
def test_the_weights_are_padded_and_in_the_cards_encoding(name):
    with worker():
        layer = build(FORMATS[name], [weights.weight(FORMATS[name].weights, N, K)])
    assert (layer.weight.dtype, max(layer.weight.stride())) == (card.NATIVE, K + 256)


def test_a_nan_stays_in_its_own_row():
    """The rows that fill a graph's batch may hold anything."""
    form, x, weight = FORMATS["fp8_dynamic"], weights.inputs(4, K), weights.weight("tensor", N, K)
    x[3] = torch.nan
    with worker():
        y, _ = build(form, [weight])(x)
    assert_right(y[:3], x[:3], weight.values(), form)


def test_the_bound_on_an_input_is_honoured():
    form = Format(
        "fbgemm_fp8", {"activation_scale_ub": 1.5, "modules_to_not_convert": []}, "row", "row"
    )
    x, weight = weights.inputs(4, K), weights.weight("row", N, K)
    with worker():
        y, _ = build(form, [weight])(x)
    assert_right(y, x.clamp(-1.5, 1.5), weight.values(), form)


@pytest.mark.parametrize("name", ["ct_row", "fp8_block"])
def test_a_model_may_quantise_the_input_itself(name):
    form, x = FORMATS[name], weights.inputs(4, K)
    weight, (a, scale) = (
        weights.weight(form.weights, N, K),
        weights.quantize(x, form.inputs, card.NATIVE),
    )
    with worker():
        layer = build(form, [weight])
    kernel, operands = kernel_of(layer), {"A": a, "As": scale, "B": layer.weight}
    if name == "fp8_block":
        y = kernel.apply_block_scaled_mm(**operands, Bs=layer.weight_scale_inv)
    else:
        rest = {"out_dtype": BF16, "bias": None, "output_shape": [4, N]}
        y = kernel.apply_scaled_mm(**operands, Bs=layer.weight_scale, **rest)
    assert_right(y, x, weight.values(), form)


def test_input_scales_that_must_be_powers_of_two():
    x, weight = weights.inputs(4, K), weights.weight("block", N, K)
    with worker():
        layer = build(FORMATS["fp8_block"], [weight])
        kernel_of(layer).config.activation_scale_ue8m0 = True
        y, _ = layer(x)
    seen = weights.quantized(x, "1x128", card.NATIVE, pow2=True)
    oracle.assert_within(y, *weights.linear(seen, weight.values()))


def test_block_scales_that_are_exponents():
    """As DeepSeek-V4 has them. On gfx942 vLLM adds one to each."""
    form, x = FORMATS["fp8_block"], weights.inputs(4, K)
    codes, scale = weights.weight("block", N, K)
    weight, config = weights.Weight(codes, scale.to(oracle.E8M0)), form.quant_config()
    config.is_scale_e8m0 = True
    with worker():
        layer = build(form, [weight], quant_config=config)
        y, _ = layer(x)
    assert layer.weight_scale_inv.dtype == oracle.E8M0
    assert_right(y, x, weight.values(), form)


@pytest.mark.parametrize("invariant", "01")
def test_layers_compile_into_one_graph_for_any_batch(invariant, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", invariant)
    torch.compiler.reset()
    forms = [FORMATS[n] for n in ("fp8_static", "ct_row", "fp8_block", "ct_mx", "ct_block_only")]
    parts = [weights.weight(form.weights, N, K) for form in forms]
    with worker(), torch_fp8.batch_invariant(False):
        layers = [build(form, [part]) for form, part in zip(forms, parts, strict=True)]
        compiled = torch.compile(
            lambda x: [layer(x)[0] for layer in layers], fullgraph=True, backend="aot_eager"
        )
        first, second = weights.inputs(7, K), weights.inputs(3, K)
        torch._dynamo.mark_dynamic(first, 0)
        compiled(first)
        with torch.compiler.set_stance("fail_on_recompile"):
            results = compiled(second)
    for y, form, part in zip(results, forms, parts, strict=True):
        assert_right(y, second, part.values(), form)


def test_other_blocks_are_left_to_vllm_or_refused_by_name():
    with worker():
        form = Format("fp8", DYNAMIC | {"weight_block_size": [64, 64]}, "block", "1x128")
        assert not is_ours(choose(form))
        config = compressed({"strategy": "block", "block_structure": [64, 64]}, None)
        layer = choose(Format("compressed-tensors", config, "block", None))
        with pytest.raises(ValueError, match=r"these are \[64, 64\]"):
            layer.quant_method.process_weights_after_loading(layer)


def test_mx_scales_that_a_cut_has_made_too_few_are_refused():
    with worker("all", 1, 2):
        layer = RowParallelLinear(
            96, N, quant_config=FORMATS["ct_mx"].quant_config(), prefix="proj"
        )
        with pytest.raises(ValueError, match="each 32 of a shard's 48 columns, but has 1"):
            layer.quant_method.process_weights_after_loading(layer)


def test_an_option_from_a_later_release_is_refused_by_name():
    with worker():
        kernel = kernel_of(choose(FORMATS["ct_row"]))
    later = dataclasses.make_dataclass(
        "Later", [("rotates", bool, False)], bases=(type(kernel.config),)
    )
    fields = {
        each.name: getattr(kernel.config, each.name) for each in dataclasses.fields(later)[:-1]
    }
    assert kernel.can_implement(later(**fields)) == (True, None)
    verdict = kernel.can_implement(later(**fields, rotates=True))
    assert verdict == (False, "does not take the option rotates")


def test_a_build_without_the_card_takes_nothing(monkeypatch):
    def not_built(_):
        raise RuntimeError("it was not built")

    monkeypatch.setattr(torch_fp8.devices, "target_of", not_built)
    with worker():
        assert not is_ours(choose(FORMATS["ct_mx"]))
        with pytest.raises(ValueError, match=r"does not take this device \(it was not built"):
            choose(FORMATS["ct_block_only"])


@pytest.mark.parametrize("mode", ["auto", "all"])
@pytest.mark.parametrize("name", ["fp8_dynamic", "ct_row", "fp8_block"])
def test_batch_invariance_changes_no_layers_owner(name, mode, monkeypatch):
    form, x = FORMATS[name], weights.inputs(70, K)
    weight = weights.weight(form.weights, N, K)
    with worker(mode), torch_fp8.batch_invariant(False):
        was_ours = is_ours(choose(form))
        assert not torch_fp8._C.is_batch_invariant()
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        assert is_ours(choose(form)) == was_ours == torch_fp8._C.is_batch_invariant()
        if was_ours:
            layer = build(form, [weight])
            assert_right(y := layer(x)[0], x, weight.values(), form)
            oracle.assert_same_bits(layer(x[:1])[0], y[:1])


def test_it_logs_once_what_it_took(log):
    with worker():
        for name in ("ct_row", "ct_row_only", "ct_row", "quark_row"):
            choose(FORMATS[name])
    assert log.messages == [
        "torch_fp8 runs the linear layers with row weight scales and row input scales",
        "torch_fp8 runs the linear layers with row weight scales and 16-bit inputs",
    ]


def test_with_aiter_on_it_takes_only_what_vllm_lacks(log, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    with worker("all"):
        assert not is_ours(choose(FORMATS["fp8_block"]))
        assert is_ours(choose(FORMATS["ct_block_only"]))
    assert log.text.count("because VLLM_ROCM_USE_AITER is on") == 1


def test_a_missing_hook_changes_nothing_and_gives_one_line(log, monkeypatch):
    monkeypatch.setattr(HOST, "_has_stepped_aside", False)
    monkeypatch.setattr(kernels, "_POSSIBLE_FP8_KERNELS", untouched := {})
    monkeypatch.delattr(kernels, "_POSSIBLE_MXFP8_KERNELS")
    torch_fp8.importing._actions[kernels.__name__]()
    (line,) = log.messages
    assert untouched == {} and "steps aside" in line and "_POSSIBLE_MXFP8_KERNELS" in line


def test_compiled_graphs_are_keyed_on_the_plugin():
    assert envs.compile_factors()["TORCH_FP8_SERVING"].startswith("auto, torch_fp8 ")


def test_ray_workers_are_given_the_recordings_path(monkeypatch):
    monkeypatch.setenv("TORCH_FP8_RECORD", "calls.json")
    assert "TORCH_FP8_RECORD" in ray_env.get_env_vars_to_copy()
