"""What torch expects of an operator: schemas, fakes, gradients and compilation."""

import oracle
import pytest
import torch
from oracle import BF16, E4M3, E5M2, FP32
from samples import integers, normal, scale_for
from torch.utils._pytree import tree_leaves

from torch_fp8 import cast, gated_gemm, gemm, gemm_list, grouped_gemm, norm_quantize, quantize

ops = torch.ops.fp8


def examples(device):
    """Each overload's arguments. The inputs come before any `out`."""
    a, b = integers((5, 32), E4M3, device), integers((2, 8, 32), E4M3, device).mT
    x = normal((5, 32), BF16, device).requires_grad_()
    scale, ends = scale_for(a.shape, "row", device), torch.tensor([2, 4], device=device)
    bias, out = normal((2, 8), FP32, device), torch.zeros(5, 8, device=device)
    learned, gate_bias = bias.clone().requires_grad_(), bias[0].clone().requires_grad_()
    rows = x.detach()
    cache, table = b.mT[:, None], ends[None] // 4
    attended = torch.zeros(5, 1, 32, device=device)
    images, filters = a.view(2, 4, 5, 4), b.mT[0].view(8, 4, 4, 2)
    written = {"k_cache": cache.clone(), "v_cache": cache.clone(), "slots": ends}
    return [
        (ops.gemm.default, (a, b, scale), {}),
        (
            ops.gemm.default,
            (x, b[0], scale, None, learned[0].detach().requires_grad_(), FP32, "silu"),
            {},
        ),
        (ops.gemm.out, (a, b[0], scale), {"out": out}),
        (ops.grouped_gemm.default, (a, b, ends, scale, None, bias), {}),
        (ops.grouped_gemm.default, (x, b, ends, None, None, learned), {}),
        (ops.grouped_gemm.out, (a, b, ends), {"out": out}),
        (ops.gemm_list.default, ([a, x], [b[0], b[1]], [scale, None], [None, None]), {}),
        (ops.gemm_list.out, ([a], [b[0]], [scale], [None]), {"out": [out]}),
        (ops.cast.default, (x.detach().t(), E4M3), {}),
        (ops.cast.default, (a, FP32, scale), {}),
        (ops.dequantize.default, (a.view(torch.uint8), scale, None, BF16, 16), {}),
        *[
            (ops.quantize.default, (x.detach(), E4M3, s), {})
            for s in ("tensor", "row", "128x128", "mx")
        ],
        (ops.gated_gemm.default, (a, b, scale), {}),
        (ops.gated_gemm.default, (x, b[0], None, None, gate_bias, "gelu", FP32), {}),
        (ops.gated_gemm.default, (a, b, scale, None, bias[0], "relu", None, "1x128"), {}),
        (ops.gated_gemm.default, (a, b[0], None, None, None, "silu", E5M2, "mx"), {}),
        (ops.gated_gemm.default, (x, b, None, None, learned, "relu", None, None, False, ends), {}),
        (ops.grouped_gemm.default, (x.detach().t().requires_grad_(), x, ends), {}),
        (ops.moe.default, (rows, b.mT, b[..., :4], ends.expand(5, 2) // 3, rows[:, :2]), {}),
        (
            ops.moe.default,
            (rows, b.mT, b, ends.expand(5, 2) // 3, rows[:, :2]),
            {"out_dtype": FP32},
        ),
        (ops.attention.default, (rows.view(1, 1, 5, 32), cache[:1], cache[1:]), {"causal": True}),
        (ops.paged_attention.default, (rows[:, None], cache, cache, table, ends[1:], ends[:1]), {}),
        (
            ops.attention.out,
            (rows[None, None], cache[:1], cache[1:]),
            {"out": attended[None].transpose(1, 2)},
        ),
        (
            ops.paged_attention.out,
            (rows[:, None], cache, cache, table, ends[1:], ends[:1]),
            {"out": attended},
        ),
        (ops.append_to_cache.default, (rows[:2, None], rows[2:4, None]), written),
        (ops.conv.default, (images, filters, bias[:1, :1], None, bias[0], [2], [1, 0]), {}),
        (ops.conv.default, (images[0, :, 0], filters[:, :, 0]), {"out_dtype": E5M2}),
        (ops.max_pool.default, (images, [2]), {}),
        (ops.max_pool.default, (images[0], [3, 2], [2], [1], [1], True), {}),
        (ops.avg_pool.default, (images, [2], [1]), {"out_dtype": FP32}),
        (ops.norm_quantize.default, (rows[0], rows[1]), {}),
        (ops.norm_quantize.default, (rows.t(), rows[:, 0], 1e-5, rows.t(), "1x128"), {}),
        (ops.norm_quantize.default, (rows, rows[0], 1e-5, rows, "mx", E5M2, rows[1], "layer"), {}),
        (ops.linear.default, (x, b[0].t(), bias[:1, :1], "row", None, gate_bias), {}),
        (ops.linear.default, (a[None], b[0].t(), bias[0], None, scale[None], None, FP32), {}),
    ]


@pytest.mark.parametrize("index", range(len(examples("cpu"))))
def test_opcheck(real_device, index):
    operator, arguments, keywords = examples(real_device)[index]
    # The schema check cannot compare FP8 tensors. The test below does its job.
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    results = torch.library.opcheck(operator, arguments, keywords, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


def test_inputs_are_left_unchanged_and_not_aliased(device):
    for operator, arguments, keywords in examples(device):
        inputs = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        before = [x.detach().clone() for x in inputs]
        results = [
            leaf for leaf in tree_leaves(operator(*arguments, **keywords)) if leaf is not None
        ]
        for x, original in zip(inputs, before, strict=True):
            oracle.assert_same_bits(x, original)
            assert all(
                r.untyped_storage().data_ptr() != x.untyped_storage().data_ptr() for r in results
            )


def test_no_argument_is_keyword_only():
    schemas = [operator._schema for operator, _, _ in examples("cpu")]
    assert not any(argument.kwarg_only for schema in schemas for argument in schema.arguments)


def wide_copies(*tensors):
    return [x.detach().double().requires_grad_() for x in tensors]


def assert_gradients(tensors, copies, steps=1):
    """Within the rounding of a few bf16 steps, measured against the largest gradient."""
    for x, copy in zip(tensors, copies, strict=True):
        assert x.grad.dtype == x.dtype
        oracle.assert_within(
            x.grad, copy.grad.cpu(), steps * 2.0**-9 * copy.grad.abs().max().item()
        )


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
def test_gradients_of_gemm(real_device, activation):
    shapes = [(2, 5, 48), (48, 7), (7,), (5, 1)]
    a, b, bias, addend = leaves = [
        normal(shape, BF16, real_device).requires_grad_() for shape in shapes
    ]
    scale, weights = scale_for((5, 48), "row", real_device), normal((2, 5, 7), FP32, real_device)
    y = gemm(
        a,
        b,
        scale,
        None,
        bias,
        FP32,
        activation,
        addend,
        0.25,
        -2.0,
        torch.tensor(2.0, device=real_device),
    )
    (y * weights).sum().backward()
    a, b, bias, addend = copies = wide_copies(*leaves)
    (
        oracle.ACTIVATIONS[activation](0.25 * (a * scale) @ b + bias - 2 * addend) / 2 * weights
    ).sum().backward()
    assert_gradients(leaves, copies)


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
def test_gradients_of_gated_gemm(real_device, activation):
    shapes = [(2, 5, 48), (48, 14), (14,)]
    a, b, bias = leaves = [normal(shape, BF16, real_device).requires_grad_() for shape in shapes]
    scale, weights = scale_for((5, 48), "row", real_device), normal((2, 5, 7), FP32, real_device)
    (gated_gemm(a, b, scale / 8, None, bias, activation, FP32) * weights).sum().backward()
    a, b, bias = copies = wide_copies(*leaves)
    (oracle.gated((a * scale / 8) @ b + bias, activation) * weights).sum().backward()
    assert_gradients(leaves, copies)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_of_the_new_residual(real_device, compiled):
    x, residual, weight = (
        normal(shape, BF16, real_device).requires_grad_() for shape in [(3, 40), (3, 40), (40,)]
    )

    def new_residual(x, residual):
        return norm_quantize(x, weight, residual=residual)[2]

    if compiled:
        new_residual = torch.compile(new_residual, fullgraph=True, backend="aot_eager")
    upstream = normal((3, 40), BF16, real_device)
    new_residual(x, residual).backward(upstream)
    oracle.assert_same_bits(x.grad, upstream)
    oracle.assert_same_bits(residual.grad, upstream)
    assert weight.grad is None


def test_fused_operators_compile_once_for_any_number_of_rows(real_device):
    weight, b = normal((160,), FP32, real_device), normal((272, 160), E4M3, real_device).t()

    def layer(x, residual):
        data, scale, new_residual = norm_quantize(x, weight, residual=residual, scaling="1x128")
        wide = gated_gemm(data, b, scale)
        return wide, *gated_gemm(data, b, scale, out_scaling="mx"), new_residual

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in [(3, "default"), (20, "fail_on_recompile")]:
        inputs = [normal((rows, 160), BF16, real_device) for _ in range(2)]
        with torch.compiler.set_stance(stance):
            for actual, expected in zip(compiled(*inputs), layer(*inputs), strict=True):
                oracle.assert_same_bits(actual, expected)


def test_gradients_of_groups_and_lists(real_device):
    a, b, bias = leaves = [
        normal(shape, BF16, real_device).requires_grad_() for shape in [(9, 32), (3, 32, 8), (3, 8)]
    ]
    grouped = grouped_gemm(
        a, b, torch.tensor([3, 3, 7], device=real_device), bias=bias, out_dtype=FP32
    )
    (grouped.square().sum() + gemm_list([a], [b[1]], out_dtype=FP32)[0].sum()).backward()
    a, b, bias = copies = wide_copies(*leaves)
    (
        (a[:3] @ b[0] + bias[0]).square().sum()
        + (a[3:7] @ b[2] + bias[2]).square().sum()
        + (a @ b[1]).sum()
    ).backward()
    assert_gradients(leaves, copies, steps=3)


def test_a_gradient_that_is_not_offered_raises():
    x, w = torch.ones(2, 16, requires_grad=True), integers((16, 4), E4M3, "cpu")
    scale = torch.ones(1, requires_grad=True)
    results = {
        "gemm offers no gradient for scale_b": gemm(x.bfloat16(), w, None, scale),
        "gemm offers no gradient for a": gemm(x.to(E4M3), w),
        "gemm offers no gradient for an FP8 output": gemm(x.bfloat16(), w, out_dtype=E4M3),
        "cast offers no gradient": cast(x, E4M3),
        "quantize offers no gradient": quantize(x)[1],
    }
    half, ones = x.bfloat16(), torch.ones(16)
    data, data_scale, new_residual = norm_quantize(x, ones, residual=x)
    fused = [
        ("gated_gemm offers no gradient for scale_b", gated_gemm(half, w, None, scale)),
        ("gated_gemm offers no gradient for a", gated_gemm(x.to(E4M3), w)),
        ("gradient for an FP8 output.*GatedMLP", gated_gemm(half, w, out_dtype=E4M3)),
        *[("gradient for an FP8 output", y) for y in gated_gemm(half, w, out_scaling="1x128")],
        *[("gradient for an FP8 output", y) for y in gated_gemm(half, w, out_scaling="mx")],
        *[
            ("norm_quantize offers no gradient for its FP8 data.*GatedMLP", y)
            for y in (
                data,
                data_scale * new_residual,
                norm_quantize(x.detach(), ones * scale)[0],
            )
        ],
    ]
    for message, result in [*results.items(), *fused]:
        with pytest.raises(RuntimeError, match=message):
            result.float().sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="out offers no gradients"):
        gemm(x.bfloat16(), w, out=torch.empty(2, 4))
