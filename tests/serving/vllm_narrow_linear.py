"""vLLM's own selection, loaders and layers with 4-bit or int8 weights, on the plugin."""

import oracle
import pytest
import torch
from oracle import BF16
from serving import weights
from serving.vllm_host import CONFIG, HOST, is_ours, kernel_of, worker
from serving.vllm_narrow import FORMATS, FP4_FORMATS, Checkpoint, Format, ct_int8, ct_packed, gptq

import torch_fp8
from torch_fp8.checkpoints import saving, schemes

# isort: split
from vllm.config.quantization import QuantizationConfigArgs
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.mxfp4 import emulation
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear

pytest_plugins = ["serving.vllm_log"]

N, K = 128, 512
each_format = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture
def without_rdna_kernel(monkeypatch):
    """It takes more shapes than vLLM's kernel for the other cards."""
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", "RDNAHybridW4A16LinearKernel")


def choose(form, k=K, n=N):
    return RowParallelLinear(k, n, bias=False, quant_config=form.quant_config(), prefix="proj")


def load(layer, parts, bias=None):
    for index, part in enumerate(parts):
        shard = [index] if len(parts) > 1 else []
        for name, tensor in (part.tensors | ({} if bias is None else {"bias": bias})).items():
            parameter = getattr(layer, name)
            parameter.weight_loader(parameter, tensor, *shard)
    layer.quant_method.process_weights_after_loading(layer)
    assert is_ours(layer)
    return layer


def assert_right(y, x, w, form, bias=None):
    seen = oracle.exact(x)
    if form.inputs is not None:
        amax = x.float().abs().amax(1, keepdim=True)
        scale = amax / 127 if form.inputs == "row" else torch.full_like(amax, form.inputs)
        seen = (x.float() / scale).round().clamp(-128, 127).double() * scale.double()
    assert y.dtype == BF16
    oracle.assert_within(y, *weights.linear(seen, w, bias))


@each_format
@pytest.mark.parametrize("has_quark", [False, True])
def test_by_default_it_takes_what_vllm_lacks_or_emulates(name, has_quark, monkeypatch):
    """vLLM emulates MXFP4 only with that package."""
    monkeypatch.setattr(emulation, "has_quark", lambda: has_quark)
    with worker("auto"):
        assert is_ours(choose(FORMATS[name])) == (name in FP4_FORMATS)


@each_format
@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (1, 2)])
def test_a_joined_layer_split_by_columns(name, rank, ranks):
    form, x, bias = FORMATS[name], weights.inputs(6, K), torch.randn(N).to(BF16)
    parts = [form.make(N, K) for _ in range(2)]
    with worker("all", rank, ranks):
        options = {"bias": True, "quant_config": form.quant_config(), "prefix": "proj"}
        layer = load(MergedColumnParallelLinear(K, [N, N], **options), parts, bias)
        y, _ = layer(x.view(2, 3, K))
        assert layer(x[:0])[0].shape == (0, 2 * N // ranks)
    w = torch.cat([part.values.chunk(ranks)[rank] for part in parts])
    assert_right(y.flatten(0, 1), x, w, form, bias.chunk(ranks)[rank].repeat(2))


@pytest.mark.parametrize(
    ("scaling", "weight_only"),
    [("int8", False), ("int8", True), ("mxfp4", True), ("nvfp4", True), ("int4", True)],
)
def test_gate_and_up_as_save_writes_them(scaling, weight_only):
    """The two differ in size, so one's scale would not do for the other."""
    own = {
        name: torch_fp8.ScaledTensor.from_float(
            size * torch.randn(N, K).to(BF16), scaling, weight_only
        )
        for name, size in (("gate_proj", 0.02), ("up_proj", 0.1))
    }
    stored = {f"{name}.weight": weight for name, weight in own.items()}
    config = schemes.write(saving._compress(stored), [])
    form = Format(config["quant_method"], config, None, None if weight_only else "row")
    x, parts = weights.inputs(3, K), []
    for name, weight in own.items():
        tensors = {key.rpartition(".")[2]: v for key, v in stored.items() if key.startswith(name)}
        values = weight.dequantize(BF16 if scaling == "int4" else torch.float32).double()
        if scaling == "int8" and weight_only:  # vLLM keeps this scale in the model's type.
            values = weight.codes * weight.scale.to(BF16).double()
        parts.append(Checkpoint(tensors, values))
    with worker():
        options = {"bias": False, "quant_config": form.quant_config(), "prefix": "proj"}
        y, _ = load(MergedColumnParallelLinear(K, [N, N], **options), parts)(x)
    assert_right(y, x, torch.cat([part.values for part in parts]), form)


@each_format
def test_a_layer_split_by_rows(name):
    """Its packed words are square, so their shape does not show which way they lie."""
    form, x = FORMATS[name], weights.inputs(5, K // 2)
    part = form.make(32, K)
    with worker("all", 1, 2):
        y, _ = load(choose(form, K, 32), [part])(x)
    assert_right(y, x, part.values.chunk(2, 1)[1], form)


@pytest.mark.parametrize("name", ["gptq", "awq", "ct_int4"])
def test_int4_scales_are_kept_as_a_gpu_reads_them(name):
    with worker():
        layer = load(choose(FORMATS[name]), [FORMATS[name].make(N, K)])
    data, scale, _ = kernel_of(layer)._get_weight_params(layer)
    assert (data.shape, data.dtype, scale.dtype) == ((N, K // 2), torch.uint8, torch.int32)
    assert data.is_contiguous() and scale.is_contiguous()


@pytest.mark.parametrize(
    ("form", "k", "n"), [(ct_packed(96), 192, N), (ct_packed(32), K, 12)], ids=["group", "rows"]
)
@pytest.mark.usefixtures("without_rdna_kernel")
def test_by_default_it_takes_the_shards_that_vllm_refuses(form, k, n):
    """A group of any size will do where it is a shard's whole row."""
    x, part = weights.inputs(3, k // 2), form.make(n, k)
    with worker("auto", 1, 2):
        y, _ = load(choose(form, k, n), [part])(x)
    assert_right(y, x, part.values.chunk(2, 1)[1], form)


@pytest.mark.parametrize(
    ("form", "k", "n", "reason"),
    [
        (ct_packed(96), 384, N, "int4 groups of 96"),
        (ct_packed(8), K, N, "int4 groups of 8"),
        (gptq(128), 384, N, "a shard of 192 columns, which is no multiple of 128"),
        (gptq(128), 128, N, "a shard of 64 columns, which is no multiple of 128"),
        (ct_packed(-1), 40, N, "a shard of 20 columns, which is no multiple of 16"),
        (ct_packed(32, has_points=True), K, 12, "a shard of 12 rows"),
        (ct_packed(128, bits=3), K, N, "weights of uint3b4"),
        (ct_packed(128, has_points=True, bits=8), K, N, "weights of uint8 with zero points"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.usefixtures("without_rdna_kernel")
def test_what_no_kernel_takes_is_refused_by_name(form, k, n, reason):
    with worker("all", 1, 2), pytest.raises(ValueError, match=f"does not take {reason}"):
        choose(form, k, n)


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (ct_int8(True, False, symmetric=False), "asymmetric int8 inputs"),
        (ct_int8(True, True, symmetric=False), "asymmetric int8 inputs"),
        (ct_packed(32, bits=8), "int8 groups of 32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_it_cannot_honour_stays_with_vllm(form, reason, log):
    with worker():
        assert not is_ours(choose(form))
    assert log.messages == [
        f"torch_fp8 leaves linear layers to vLLM, because it does not take {reason}"
    ]


def test_reordered_activations_never_reach_a_kernel():
    """No kernel is told of them, so the plugin relies on this."""
    with worker():
        with pytest.raises(ValueError, match="activation ordering"):
            choose(gptq(128, desc_act=True))
        with pytest.raises(ValueError, match="actorder"):
            choose(ct_packed(128, actorder="group"))


@pytest.mark.parametrize(
    ("form", "k", "reason"),
    [
        (FORMATS["ct_mxfp4"], 96, "each 32 of a shard's 48 columns, but has 1"),
        (FORMATS["ct_nvfp4"], 48, "each 16 of a shard's 24 columns, but has 1"),
    ],
    ids=["mxfp4", "nvfp4"],
)
def test_a_cut_inside_a_group_is_refused_on_loading(form, k, reason):
    with worker("all", 1, 2):
        layer = choose(form, k)
        with pytest.raises(ValueError, match=reason):
            layer.quant_method.process_weights_after_loading(layer)


def test_inputs_stay_wide_only_where_vllm_allows_it(monkeypatch):
    monkeypatch.setattr(emulation, "has_quark", lambda: True)
    with worker(), monkeypatch.context() as patch:
        patch.setenv("VLLM_STRICT_QUANT_SCHEME", "1")
        owners = {name: is_ours(choose(form)) for name, form in FP4_FORMATS.items()}
        assert [name for name in owners if owners[name]] == ["ct_nvfp4_only"]
    named = QuantizationConfigArgs(linear={"activation": "mxfp4"})
    monkeypatch.setattr(CONFIG.model_config, "quantization_config", named)
    with worker():
        assert not is_ours(choose(FORMATS["ct_mxfp4"]))


def test_nvfp4_follows_the_users_choice_of_kernel(monkeypatch):
    with worker(), monkeypatch.context() as patch:
        patch.setattr(CONFIG.kernel_config, "linear_backend", "emulation")
        assert not is_ours(choose(FORMATS["ct_nvfp4"]))
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", "TorchFp8NvFp4LinearKernel")
    with worker():
        assert not is_ours(choose(FORMATS["ct_nvfp4"]))
        with pytest.raises(ValueError, match=r"(?i)nvfp4 (linear|kernel)"):
            choose(FORMATS["ct_nvfp4_only"])


@pytest.mark.parametrize("name", ["ct_mxfp4", "ct_nvfp4", "ct_nvfp4_only", "ct_int4"])
def test_under_batch_invariance_it_takes_what_vllm_would_widen(name, monkeypatch):
    form, x = FORMATS[name], weights.inputs(70, K)
    part = form.make(N, K)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with worker("auto"), torch_fp8.batch_invariant(False):
        layer = load(choose(form), [part])
        assert torch_fp8._C.is_batch_invariant()
        assert_right(y := layer(x)[0], x, part.values, form)
        oracle.assert_same_bits(layer(x[:1])[0], y[:1])


def test_layers_compile_into_one_graph_for_any_batch():
    torch.compiler.reset()
    forms = [FORMATS[n] for n in ("ct_mxfp4", "modelopt_nvfp4", "awq", "ct_int8", "ct_int8_static")]
    parts = [form.make(N, K) for form in forms]
    with worker():
        layers = [load(choose(form), [part]) for form, part in zip(forms, parts, strict=True)]
        compiled = torch.compile(
            lambda x: [layer(x)[0] for layer in layers], fullgraph=True, backend="aot_eager"
        )
        first, second = weights.inputs(7, K), weights.inputs(3, K)
        torch._dynamo.mark_dynamic(first, 0)
        compiled(first)
        with torch.compiler.set_stance("fail_on_recompile"):
            results = compiled(second)
    for y, form, part in zip(results, forms, parts, strict=True):
        assert_right(y, second, part.values, form)


def test_other_hooks_for_one_family_leave_us_the_rest(log, monkeypatch):
    monkeypatch.setattr(HOST, "_has_stepped_aside", False)
    monkeypatch.setattr(HOST, "wrap", lambda *_: None)
    monkeypatch.setattr(kernels, "init_nvfp4_linear_kernel", lambda rotates: None)
    monkeypatch.setattr(kernels, "_POSSIBLE_MXFP4_KERNELS", untouched := {})
    monkeypatch.setattr(kernels, "_POSSIBLE_KERNELS", entered := {})
    torch_fp8.importing._actions[kernels.__name__]()
    (line,) = log.messages
    assert entered and not untouched and "steps aside" in line and "rotates" in line
