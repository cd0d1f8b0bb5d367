"""SGLang's own linear method and its runner of experts, on the plugin."""

import dataclasses
import importlib.abc
import importlib.machinery
import sys
from unittest import mock

import oracle
import pytest
import torch
import torch._dynamo.testing  # Torch must look for Triton before it is mocked.
from oracle import BF16, E4M3
from serving import card, weights

import torch_fp8


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Mocks the packages that hold SGLang's GPU kernels, which no case here calls."""

    def find_spec(self, name, *_):
        if name.partition(".")[0] in ("triton", "sgl_kernel", "torchvision"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(__spec__=spec, __path__=[], __version__="3.6.0")

    def exec_module(self, module):
        pass


card.plug_in()
sys.meta_path.append(_Absent())

from sglang.srt.plugins import load_plugins  # noqa: E402

load_plugins()

from sglang.srt import batch_invariant_ops  # noqa: E402
from sglang.srt.layers.moe.moe_runner import MoeRunner, MoeRunnerConfig  # noqa: E402
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo  # noqa: E402
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe  # noqa: E402
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput  # noqa: E402
from sglang.srt.layers.moe.topk import StandardTopKOutput  # noqa: E402
from sglang.srt.layers.moe.utils import MoeRunnerBackend  # noqa: E402
from sglang.srt.layers.quantization import fp8, fp8_utils  # noqa: E402

from torch_fp8.integrations.sglang import HOST, linear, selection  # noqa: E402

N, K, EXPERTS, TOKENS, STATIC = 256, 384, 4, 9, 0.078125
INPUTS = {"static": STATIC, "tensor": "row", "row": "row", "block": "1x128"}


@pytest.fixture(autouse=True)
def _take_all(monkeypatch):
    monkeypatch.setattr(HOST, "mode", "all")
    selection._decide.cache_clear()
    with torch.no_grad():
        yield


def layer_of(kind):
    """A layer's function, as SGLang's method for `fp8` checkpoints runs it, and its weight."""
    weight = weights.weight("block" if kind == "block" else "tensor", N, K)
    scheme = "static" if kind == "static" else "dynamic"
    config = fp8.Fp8Config(True, scheme, weight_block_size=[128, 128] if kind == "block" else None)
    method, layer = fp8.Fp8LinearMethod(config), torch.nn.Module()
    method.create_weights(layer, K, [N], K, N, BF16, skip_block_quant_check=True)
    layer.weight.copy_(weight.codes)
    getattr(layer, "weight_scale_inv" if kind == "block" else "weight_scale").copy_(weight.scale)
    if kind == "static":
        layer.input_scale.fill_(STATIC)
    method.process_weights_after_loading(layer)
    return lambda x, bias=None: method.apply(layer, x, bias), weight


def assert_right(y, x, kind, weight, bias=None):
    seen = weights.quantized(x, INPUTS[kind], E4M3)
    assert y.dtype == BF16
    oracle.assert_within(y, *weights.linear(seen, weight.values(), bias))


@pytest.mark.parametrize("kind", ["static", "tensor", "block"])
def test_a_linear_layer_eager_and_compiled(kind):
    (layer, weight), x, bias = layer_of(kind), weights.inputs(6, K), torch.randn(N).to(BF16)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for run in (compiled, layer):
        assert_right(run(x.view(2, 3, K), bias).flatten(0, 1), x, kind, weight, bias)


@pytest.mark.parametrize("kind", ["tensor", "block"])
def test_an_input_that_is_already_quantised(kind):
    (layer, weight), x = layer_of(kind), weights.inputs(6, K)
    assert_right(layer(weights.quantize(x, INPUTS[kind], E4M3)), x, kind, weight)


def test_row_scales():
    weight, x = weights.weight("row", N, K), weights.inputs(6, K)
    assert_right(fp8_utils.apply_fp8_linear(x, weight.codes.t(), weight.scale), x, "row", weight)


@pytest.mark.parametrize("target", ["gfx90a", "gfx1100", "gfx1201", "gfx942"])
def test_by_default_it_takes_only_what_needs_a_missing_scaled_mm(target, monkeypatch):
    monkeypatch.setattr(HOST, "mode", "auto")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(card.PROPERTIES, "gcnArchName", target)
    monkeypatch.setattr(selection.aiter, "use_aiter", lambda: False)
    x, row, block = weights.inputs(2, K), weights.weight("row", N, K), weights.weight("block", N, K)
    is_taken = linear._scaled(x, row.codes.t(), row.scale) is not None
    assert is_taken == (target in ("gfx90a", "gfx1100"))
    assert linear._blocked(x, block.codes, [128, 128], block.scale) is None


def test_other_blocks_and_aiters_layouts_stay_with_sglang(monkeypatch):
    x, weight = weights.inputs(2, K), weights.weight("block", N, K)
    assert linear._blocked(x, weight.codes, [64, 64], weight.scale) is None
    monkeypatch.setattr(selection.aiter, "use_aiter", lambda: True)
    assert linear._blocked(x, weight.codes, [128, 128], weight.scale) is None


def run_experts(kind, x, ids, shares, **options):
    """The runner's result, and each expert's gate, up and down weights."""
    scaling = "tensor" if kind == "static" else kind
    up = [weights.weight(scaling, 2 * N, K) for _ in range(EXPERTS)]
    down = [weights.weight(scaling, K, N, sparse=True) for _ in range(EXPERTS)]
    (w13, w13_scale), (w2, w2_scale) = (map(torch.stack, zip(*w, strict=True)) for w in (up, down))
    static = torch.tensor(STATIC) if kind == "static" else None
    info = TritonMoeQuantInfo(
        w13,
        w2,
        use_fp8_w8a8=True,
        per_channel_quant=kind == "row",
        w13_scale=w13_scale.flatten() if scaling == "tensor" else w13_scale,
        w2_scale=w2_scale.flatten() if scaling == "tensor" else w2_scale,
        a13_scale=static,
        a2_scale=static,
        block_shape=[128, 128] if kind == "block" else None,
    )
    runner = MoeRunner(MoeRunnerBackend.TRITON, MoeRunnerConfig(**options))
    routed = StandardDispatchOutput(x, None, StandardTopKOutput(shares, ids, None))
    values = [(u.values(), d.values()) for u, d in zip(up, down, strict=True)]
    return runner.run(routed, info).hidden_states, values


EXPERT_CASES = {
    **{kind: (kind, {}, weights.swiglu()) for kind in INPUTS},
    "scaled": ("row", {"routed_scaling_factor": 2.0, "inplace": False}, weights.swiglu()),
    "limit": ("row", {"swiglu_limit": 0.25}, weights.swiglu(0.25)),
    "gpt_oss": (
        "row",
        {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 0.5},
        weights.swiglu(0.5, 1.702, 1),
    ),
}


@pytest.mark.parametrize("name", EXPERT_CASES)
def test_experts(name):
    (kind, options, activation), x = EXPERT_CASES[name], weights.inputs(TOKENS, K) / 4
    ids, shares = weights.routes(TOKENS, EXPERTS, 2)
    ids[0, 0] = -1  # Another rank's expert.
    seen = weights.quantized(x, INPUTS[kind], E4M3)
    y, values = run_experts(kind, x, ids, shares, **options)
    assert (y is x) == options.get("inplace", True)
    results = {}
    for index, (up, down) in enumerate(values):
        halves = (up[::2], up[1::2]) if name == "gpt_oss" else up.chunk(2)
        static = STATIC if kind == "static" else 0.0
        results[index] = weights.expert(seen, *halves, down, activation, static_scale=static)
    shares = shares * options.get("routed_scaling_factor", 1)
    oracle.assert_within(y, *weights.mixture(results, ids, shares))


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "relu2", "is_gated": False},
        {"gemm1_clamp_limit": 7.0},
        {"gemm1_alpha": 1.5, "gemm1_clamp_limit": 7.0},
        {"no_combine": True},
    ],
    ids=str,
)
def test_what_it_cannot_honour_stays_with_sglang(options, monkeypatch):
    monkeypatch.setattr(fused_moe, "outplace_fused_experts", lambda *_, **__: "theirs")
    x, routes = weights.inputs(TOKENS, K), weights.routes(TOKENS, EXPERTS, 2)
    assert run_experts("row", x, *routes, inplace=False, **options)[0] == "theirs"


def test_a_runner_with_other_options_is_left_alone(monkeypatch, caplog):
    monkeypatch.setattr(HOST, "_has_stepped_aside", False)
    monkeypatch.setattr(
        fused_moe, "MoeRunnerConfig", dataclasses.make_dataclass("Later", ["inplace"])
    )
    before = fused_moe.fused_experts
    torch_fp8.importing._actions[fused_moe.__name__]()
    assert fused_moe.fused_experts is before and "MoeRunnerConfig has no activation" in caplog.text


def test_batch_invariance_follows_sglangs(monkeypatch):
    # SGLang's own switch is already on, so that it leaves torch's operators alone.
    monkeypatch.setattr(batch_invariant_ops.batch_invariant_ops, "_batch_invariant_MODE", True)
    with torch_fp8.batch_invariant(False):
        batch_invariant_ops.enable_batch_invariant_mode()
        assert torch_fp8._C.is_batch_invariant()
