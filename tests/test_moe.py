"""The moe operator, against float64."""

import oracle
import pytest
import torch
from oracle import BF16, E4M3, E4M3Z, E5M2, FP16, FP32
from samples import embedded, integers, normal, scale_for

import torch_fp8
from torch_fp8 import moe, reference
from torch_fp8.devices import target_of
from torch_fp8.formats import DTYPES
from torch_fp8.tuning.steering import observe

INPUTS = {"tensor": "tensor", "row": "row", "128x128": "1x128", "mx": "mx"}


def native(device):
    return DTYPES[target_of(device).native_type]


def layer(
    device,
    tokens=9,
    top_k=2,
    experts=3,
    hidden=160,
    width=128,
    cover="row",
    dtype=BF16,
    weight_dtype=None,
    gated=True,
):
    """Every block of x has the FP8 type's largest value, where the weights are 0. So x has a scale
    of 1, and the first product is exact."""
    weight_dtype = weight_dtype or native(device)
    x = integers((tokens, hidden), dtype, device, 2)
    x[:, ::32] = torch.finfo(native(device)).max
    w_up = integers((experts, (1 + gated) * width, hidden), FP32, device, 1)
    w_up[..., ::32] = 0
    w_down = integers((experts, hidden, width), weight_dtype, device, 1)
    return {
        "x": x,
        "w_up": w_up.to(weight_dtype),
        "w_down": w_down,
        "expert_ids": torch.randint(experts, (tokens, top_k), device=device),
        "expert_weights": torch.randint(-2, 1, (tokens, top_k), device=device).float().exp2(),
        "activation": "relu",
        "scale_up": scale_for(w_up.shape, cover, device),
        "scale_down": scale_for(w_down.shape, cover, device),
        "input_scaling": INPUTS.get(cover),
        "out_dtype": FP32,
    }


def quantized(x, dtype, block, pow2):
    """The values that FP8 data with a scale for each `block` stand for."""
    parts = []
    for part in x.float().split(block, -1):
        scale = (part.abs().amax(-1, keepdim=True) / torch.tensor(torch.finfo(dtype).max)).clamp(
            min=2.0**-126
        )
        scale = scale.double().log2().ceil().exp2().float() if pow2 else scale
        parts.append(oracle.exact(oracle.rounded((part / scale).numpy(), dtype)) * scale)
    return torch.cat(parts, -1)


def expected(call, fp8):
    """The result, and the sum of the magnitudes of its terms. Each slot is worked out alone."""

    def given(name, absent=None):
        return call.get(name, absent) if call.get(name) is not None else absent

    def product(rows, name):
        weight = oracle.exact(call[f"w_{name}"]) * oracle.spread(
            call[f"scale_{name}"], call[f"w_{name}"].shape
        )
        bias = oracle.exact(given(f"bias_{name}", torch.zeros(weight.shape[:2])))[ids]
        sums = [
            torch.einsum("tjk,enk->tjen", *pair)
            for pair in ((rows, weight), (rows.abs(), weight.abs()))
        ]
        own = [
            each.gather(2, ids[..., None, None].expand(-1, -1, 1, weight.shape[1]))[:, :, 0]
            for each in sums
        ]
        return own[0] + bias, own[1] + bias.abs()

    def statically(rows, scale, weight):
        dtype = E4M3Z if "fnuz" in str(weight.dtype) else E4M3
        return (
            oracle.exact(oracle.rounded((rows / scale.item()).float().numpy(), dtype))
            * scale.item()
        )

    x, ids, experts = call["x"], call["expert_ids"].cpu().long(), len(call["w_up"])
    places = given("expert_map", torch.arange(experts)).tolist()
    ids = ids.clone().apply_(lambda i: places[i] if 0 <= i < len(places) else -1)
    is_local = (ids >= 0) & (ids < experts)
    ids, weights = (
        ids.where(is_local, 0),
        oracle.exact(call["expert_weights"]).where(is_local, 0)[..., None],
    )
    rows = oracle.exact(x)[:, None].expand(*ids.shape, -1)
    if given("weights_first"):
        rows, weights = rows * weights, is_local[..., None].double()
    if given("input_scale_up") is not None:
        rows = statically(rows, call["input_scale_up"], call["w_up"])

    rows = product(rows, "up")[0]
    activate, limit = oracle.ACTIVATIONS[call["activation"]], given("limit", torch.inf)
    is_gated = rows.shape[-1] != call["w_down"].shape[-1]
    if is_gated:
        gate, up = (rows[..., ::2], rows[..., 1::2]) if given("interleaved") else rows.chunk(2, -1)
        rows = activate(gate.clamp(max=limit)) * (up.clamp(-limit, limit) + given("up_offset", 0))
    else:
        rows = activate(rows)
    scaling, static = call["input_scaling"], given("input_scale_down")
    if not (is_gated and scaling and static is None):
        wide = BF16 if x.dtype == FP32 and not scaling and static is None else x.dtype
        rows = oracle.exact(oracle.rounded(rows.float().numpy(), wide))
    if static is not None:
        rows = statically(rows, static, call["w_down"])
    elif scaling:
        is_mx = scaling == "mx" or given("down_had_four_bits", False)
        rows = quantized(rows, fp8, 32 if is_mx else 128, is_mx)
    rows, magnitudes = product(rows, "down")
    return (rows * weights).sum(1), (magnitudes * weights.abs()).sum(1)


def bounded(call, dtype, device):
    """The result, and how far one of `dtype` may lie from it."""
    right, magnitudes = expected(call, native(device))
    rounding = 0 if dtype == FP32 else torch.finfo(dtype).eps / 2
    error = oracle.sum_error(call["w_down"].shape[-1] + 8, magnitudes, device)
    return right, error + rounding * magnitudes


def check(call, device):
    result = moe(**call)
    right, error = bounded(call, result.dtype, device)
    assert result.dtype == (call["out_dtype"] or call["x"].dtype)
    oracle.assert_within(result, right, error)
    if native(device) == torch_fp8.native_dtype(device):
        oracle.assert_within(reference.moe(**call), right, error)
    return result


@pytest.mark.parametrize(
    ("cover", "tokens"), [("tensor", 1), ("row", 70), ("128x128", 21), ("mx", 9)]
)
def test_each_scaling(device, cover, tokens):
    check(layer(device, tokens, 3, cover=cover, width=256), device)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "cover"),
    [(BF16, E4M3, "128x128"), (FP16, torch.int8, "row"), (FP32, E5M2, "mx"), (BF16, BF16, None)],
    ids=str,
)
def test_weight_only(device, dtype, weight_dtype, cover):
    check(
        layer(device, cover=cover, dtype=dtype, weight_dtype=weight_dtype)
        | {"input_scaling": None},
        device,
    )


@pytest.mark.parametrize("is_static", [False, True])
def test_int8_inputs(device, is_static):
    """Every row of x has a scale of 1, and the hidden rows are quantised from bf16."""
    call = layer(device, 1, 1, weight_dtype=torch.int8)
    call["x"][:, ::32] = 127
    if is_static:
        call["input_scale_up"], call["input_scale_down"] = torch.tensor([1.0, 4.0], device=device)
    assert [each.problem.a for each in observe(lambda: moe(**call))] == ["int8"] * 2
    expert = int(call["expert_ids"])
    up, down = (
        oracle.exact(call[f"w_{name}"][expert]) * oracle.exact(call[f"scale_{name}"][expert])
        for name in ("up", "down")
    )
    hidden = oracle.gated(oracle.exact(call["x"]) @ up.t(), "relu").bfloat16().float()
    scale = 4.0 if is_static else hidden.abs().max() / torch.tensor(127.0)
    hidden = (hidden / scale).round().clamp(-128, 127).double() * scale
    weight = oracle.exact(call["expert_weights"])
    error = oracle.sum_error(136, hidden.abs() @ down.abs().t() * weight, device)
    for function in (moe, reference.moe):
        oracle.assert_within(function(**call), hidden @ down.t() * weight, error)


@pytest.mark.parametrize("cover", ["row", "128x128"])
def test_a_clamped_interleaved_gate_with_biases(device, cover):
    call = layer(device, cover=cover, width=144)
    biases = {
        "bias_up": integers((3, 288), BF16, device),
        "bias_down": integers((3, 160), FP32, device),
    }
    check(call | biases | {"limit": 7.0, "up_offset": 1.0, "interleaved": True}, device)


@pytest.mark.parametrize(
    "options",
    [
        {"gated": False},
        {"hidden": 75, "width": 41},
        {"top_k": 11, "dtype": FP32},
        {"weight_dtype": E5M2},
    ],
    ids=str,
)
def test_other_layers(device, options):
    check(layer(device, **options) | {"out_dtype": None}, device)


@pytest.mark.parametrize("input_scaling", ["row", None])
def test_weights_before_the_experts(device, input_scaling):
    call = layer(device) | {
        "bias_up": integers((3, 256), BF16, device),
        "input_scaling": input_scaling,
    }
    call["expert_ids"][0] = -1
    check(call | {"weights_first": True}, device)


@pytest.mark.parametrize("weight_dtype", [E4M3, E4M3Z], ids=oracle.name)
def test_static_scales(device, weight_dtype):
    scales = {
        "input_scale_up": torch.tensor(4.0, device=device),
        "input_scale_down": torch.tensor([0.5], device=device),
    }
    check(layer(device, weight_dtype=weight_dtype) | scales, device)


@pytest.mark.parametrize("layout", ["padded", "odd", "columns"])
def test_any_strides(device, layout):
    call = layer(device) | {"input_scaling": None}
    call |= {
        name: embedded(call[name], layout) for name in ("x", "w_up", "w_down", "expert_weights")
    }
    check(call | {"expert_ids": call["expert_ids"].int().t().contiguous().t()}, device)


def test_ids_out_of_range_and_experts_on_other_ranks(device):
    call = layer(device, tokens=6)
    ids = [[0, 4], [-1, 2**40], [-(2**63), 5], [1, 1], [3, 2], [6, 2**32]]
    call["expert_ids"] = torch.tensor(ids, device=device)
    call["expert_weights"][1] = torch.nan
    assert not check(call, device)[[1, 2, 5]].any()
    call["expert_map"] = torch.tensor([2, -1, 7, 0, -1, 0], dtype=torch.int32, device=device)
    assert not check(call, device)[[1, 3, 5]].any()


def test_nan_reaches_only_its_own_tokens(device):
    call = layer(device, tokens=4)
    call["expert_ids"] = torch.tensor([[0, 1], [1, 0], [2, 1], [1, -1]], device=device)
    clean = moe(**call)
    call["x"][0, 1] = call["scale_down"][2] = torch.nan
    result = moe(**call)
    assert result[[0, 2]].isnan().all()
    oracle.assert_same_bits(result[[1, 3]], clean[[1, 3]])


@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(700, 7, 3), (40, 8, 4096), (1, 1, 1)])
def test_routing_at_every_size(device, tokens, top_k, experts):
    """Expert e returns e + 1."""
    ids = torch.randint(-1, experts + 1, (tokens, top_k), device=device)
    weights, empty = (
        integers(ids.shape, FP32, device),
        torch.zeros(experts, 8, 0, dtype=E4M3, device=device),
    )
    bias = torch.arange(1.0, experts + 1, device=device)[:, None].expand(-1, 8)
    result = moe(
        torch.ones(tokens, 8, device=device), empty.mT, empty, ids, weights, bias_down=bias
    )
    oracle.assert_equal(
        result, (weights * ((ids + 1) % (experts + 1))).sum(1, True).expand(-1, 8).cpu()
    )


@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"top_k": 0}, {"hidden": 0}], ids=str)
def test_empty_sizes(real_device, sizes):
    call = layer(real_device, **sizes)
    oracle.assert_equal(moe(**call), torch.zeros(call["x"].shape))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "gelu_sigmoid"])
def test_smooth_activations(real_device, activation):
    """The second weight picks each hidden value out, so only bf16's rounding is added."""
    call = layer(real_device, top_k=1, hidden=128, cover=None, weight_dtype=BF16)
    call |= {"activation": activation, "scale_up": torch.tensor(0.125, device=real_device)}
    call["w_down"] = torch.eye(128, dtype=BF16, device=real_device).expand(3, -1, -1)
    right = expected(call, None)[0]
    oracle.assert_within(moe(**call), right, 2.0**-7 * right.abs() + 2.0**-16)


def test_the_gate_quantises_and_every_run_gives_the_same_bits(real_device):
    call = layer(real_device, 200, 4, 16, width=256) | {"x": normal((200, 160), BF16, real_device)}
    up, down = (each.problem for each in observe(lambda: moe(**call)))
    assert (up.gated, up.out_scaling, up.groups, down.scaling, down.m) == (
        True,
        "1x128",
        16,
        "block",
        800,
    )
    first = moe(**call)
    for _ in range(3):
        oracle.assert_same_bits(moe(**call), first)


def test_a_graph_replays_with_other_routing(gpu):
    call, graph = layer(gpu, 300, 4, 16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = moe(**call)
    for least in (0, 15, -16):
        call["expert_ids"].random_(least, 16)
        graph.replay()
        oracle.assert_same_bits(result, check(call, gpu))


def test_scratch_does_not_grow_with_the_experts(gpu):
    peaks = []
    for experts in (8, 512):
        call = layer(gpu, 4096, 2, experts)
        torch.cuda.reset_peak_memory_stats()
        moe(**call)
        peaks.append(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
    assert peaks[1] <= peaks[0] + 2**20


ERRORS = {
    "Flatten its leading dimensions": lambda c: {"x": c["x"][None]},
    "x is float8_e4m3fn": lambda c: {"x": c["x"].to(E4M3)},
    r"pass w\.mT": lambda c: {"w_up": c["w_up"].mT, "w_down": c["w_down"].mT},
    r"w_down is \[2, 160, 128\]": lambda c: {"w_down": c["w_down"][:2]},
    r"must be \[9, top_k\]": lambda c: {"expert_ids": c["expert_ids"][1:]},
    "expert_ids is float32": lambda c: {"expert_ids": c["expert_weights"]},
    r"expert_weights is \[9, 1\]": lambda c: {"expert_weights": c["expert_weights"][:, :1]},
    "expert_map is .* 1-D": lambda c: {"expert_map": c["expert_ids"]},
    "scale_up is .* 3 dimensions": lambda c: {"scale_up": c["scale_up"][..., 0]},
    "scale_down is .* Is it transposed": lambda c: {"scale_down": c["scale_down"].mT},
    r"bias_up is \[256\]": lambda c: {"bias_up": torch.ones(256)},
    "w_up is bfloat16, but it must be FP8": lambda c: {"w_up": c["w_up"].to(BF16)},
    "input_scale_up is .* one element": lambda c: {"input_scale_up": torch.ones(3)},
    "input_scaling is 'block'": lambda c: {"input_scaling": "block"},
    "limit is 0": lambda c: {"limit": 0.0},
    "are for a gate": lambda c: {"w_up": c["w_up"][:, :128], "scale_up": None, "interleaved": True},
    "out_dtype is float8": lambda c: {"out_dtype": E4M3},
    "at most 4096": lambda c: {
        name: c[name][:1].expand(4097, -1, -1) for name in ("w_up", "w_down")
    },
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_the_cause(message):
    call = layer(torch.device("cpu"))
    with pytest.raises(RuntimeError, match=f"fp8::moe: .*{message}"):
        moe(**call | ERRORS[message](call))


def test_a_gradient_is_refused():
    call = layer(torch.device("cpu"))
    call["expert_weights"].requires_grad_()
    with pytest.raises(RuntimeError, match=r"moe offers no gradient.*nn\.Experts"):
        moe(**call).sum().backward()


def test_the_weight_of_a_slot_with_no_expert_reaches_no_shared_scale(device):
    x, w = (
        torch.ones(2, 16, dtype=BF16, device=device),
        torch.ones(1, 16, 16, device=device).to(torch.float8_e4m3fn),
    )
    ids, weights = (
        torch.tensor([[0], [-1]], device=device),
        torch.tensor([[1], [torch.nan]], device=device),
    )
    for function in (torch_fp8.moe, torch_fp8.reference.moe):
        y = function(x, w, w, ids, weights, "relu", input_scaling="tensor", weights_first=True)
        assert y[:, 0].tolist() == [256, 0]
