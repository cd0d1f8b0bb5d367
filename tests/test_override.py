"""PyTorch's scaled matmul operators under override_scaled_mm."""

import copy
import re

import oracle
import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from models import assert_near
from oracle import BF16, E4M3, E4M3Z, E5M2, FP32
from processes import ROOT, output_of
from samples import integers, scale_for

from torch_fp8 import override_scaled_mm
from torch_fp8.tuning.steering import observe

RECIPES = {
    "tensor": F.ScalingType.TensorWise,
    "row": F.ScalingType.RowWise,
    "1x128": F.ScalingType.BlockWise1x128,
    "128x128": F.ScalingType.BlockWise128x128,
    "mx": F.ScalingType.BlockWise1x32,
}
COVERS = [
    ("tensor", "tensor"),
    ("row", "row"),
    ("1x128", "128x128"),
    ("1x128", "1x128"),
    ("128x128", "1x128"),
]


def operands(device, covers, m, n, k, types=(E4M3, E4M3)):
    a, b = integers((m, k), types[0], device), integers((n, k), types[1], device)
    return a, b.t(), scale_for(a.shape, covers[0], device), scale_for(b.shape, covers[1], device)


def for_v2(scale, cover):
    """`scale` is [rows, K]. F.scaled_mm wants blocks of 128x128 with K first, and padded."""
    if cover == "128x128":
        return F.pad(scale, (0, -scale.shape[1] % 4)).t()
    return scale.t().contiguous().t() if cover == "1x128" else scale


def both_calls(a, b, scale_a, scale_b, covers):
    of_a, of_b = for_v2(scale_a, covers[0]), for_v2(scale_b, covers[1])
    of_b = of_b.t() if covers[1] == "row" else of_b
    return [
        lambda: F.scaled_mm(a, b, of_a, RECIPES[covers[0]], of_b, RECIPES[covers[1]]),
        lambda: torch._scaled_mm(
            a,
            b,
            of_a if covers[0] == "1x128" else scale_a,
            scale_b.t().contiguous() if covers[1] == "1x128" else scale_b.t(),
            out_dtype=BF16,
        ),
    ]


@pytest.mark.parametrize("covers", COVERS, ids="-".join)
def test_shapes_and_types_that_pytorch_refuses(real_device, covers):
    a, b, scale_a, scale_b = operands(real_device, covers, 131, 137, 259, (E5M2, E4M3Z))
    with override_scaled_mm():
        for call in both_calls(a, b, scale_a, scale_b, covers):
            assert len(observe(call)) == 1
            oracle.assert_equal(call(), oracle.product(a, b, scale_a, scale_b.t())[0])


@pytest.mark.parametrize("covers", COVERS, ids="-".join)
def test_it_agrees_with_pytorchs_own_kernels(gpu, covers):
    for call in both_calls(*operands(gpu, covers, 256, 384, 1024), covers):
        theirs = call()
        with override_scaled_mm():
            oracle.assert_same_bits(call(), theirs)


@pytest.mark.parametrize("dtype", [None, BF16, FP32], ids=oracle.name)
def test_defaults_are_pytorchs(real_device, dtype):
    a, b, *scales = operands(real_device, ("tensor", "tensor"), 16, 32, 16)
    bias = None if dtype == FP32 else integers((32,), BF16, real_device)
    two = torch.tensor(2.0, device=real_device)
    for result_scale in [None] + [two] * (dtype is not None):
        arguments = (a, b, *scales, bias, result_scale, dtype)
        theirs = torch._scaled_mm(*arguments)
        with override_scaled_mm():
            oracle.assert_equal(torch._scaled_mm(*arguments), oracle.exact(theirs))
            out = theirs.new_empty(0)
            assert torch._scaled_mm(*arguments, out=out) is out
            oracle.assert_equal(out, oracle.exact(theirs))


def test_the_results_scale_divides_an_fp8_output(real_device):
    """Some of PyTorch's own kernels ignore it, so they are no oracle for this."""
    x, one = torch.ones(16, 16, device=real_device).to(E4M3), torch.ones((), device=real_device)
    with override_scaled_mm():
        oracle.assert_equal(
            torch._scaled_mm(x, x.t(), one, one, None, 2 * one), torch.full((16, 16), 8)
        )


def test_mx_scales_plain_and_swizzled(real_device):
    from torchao.prototype.mx_formats.utils import to_blocked

    a, b, scale_a, scale_b = operands(real_device, ("mx", "mx"), 130, 40, 160)
    expected, recipe = oracle.product(a, b, scale_a, scale_b.t())[0], RECIPES["mx"]
    tiled = [to_blocked(scale.view(torch.uint8)).view(scale.dtype) for scale in (scale_a, scale_b)]
    swizzle = F.SwizzleType.SWIZZLE_32_4_4
    own = tiled if real_device.type == "cuda" and not torch.version.hip else (scale_a, scale_b)
    with override_scaled_mm():
        oracle.assert_equal(F.scaled_mm(a, b, scale_a, recipe, scale_b, recipe), expected)
        oracle.assert_equal(
            F.scaled_mm(a, b, tiled[0], recipe, tiled[1], recipe, swizzle, swizzle), expected
        )
        oracle.assert_equal(torch._scaled_mm(a, b, *own, out_dtype=BF16), expected)


def with_swizzle(swizzle, a, b, scale_a, scale_b, recipe=RECIPES["mx"].value):
    """As F.scaled_mm calls it, in a torch that has this SwizzleType."""
    of_a, of_b = ([[scale], [recipe], [swizzle]] for scale in (scale_a, scale_b))
    return torch._scaled_mm_v2(a, b, *of_a, *of_b, None, BF16)


@pytest.mark.parametrize(("m", "n", "k"), [(128, 128, 256), (40, 70, 288)])
def test_gfx950s_swizzle_is_decoded(real_device, m, n, k):
    """At the first shape, every layout has the same number of elements."""

    def swizzled(scale):
        across = -(-scale.shape[1] // 8)
        row, block = torch.arange(len(scale))[:, None], torch.arange(scale.shape[1])
        tile = row // 32 * across + block // 8
        place = (
            256 * tile + 64 * (block % 4) + 4 * (row % 16) + 2 * (block // 4 % 2) + row // 16 % 2
        )
        stored = torch.full((256 * (int(tile.max()) + 1),), 255, dtype=torch.uint8)
        stored[place] = oracle.bits(scale)
        return stored.view(scale.dtype).to(real_device)

    a, b, scale_a, scale_b = operands(real_device, ("mx", "mx"), m, n, k)
    with override_scaled_mm():
        result = with_swizzle(2, a, b, swizzled(scale_a), swizzled(scale_b))
    oracle.assert_equal(result, oracle.product(a, b, scale_a, scale_b.t())[0])


def test_a_layout_that_would_be_misread_is_refused(real_device):
    a, b, scale_a, scale_b = operands(real_device, ("mx", "mx"), 16, 32, 256)
    one, ends = torch.ones(1, device=real_device), torch.tensor([16], device=real_device)
    block, ones = RECIPES["1x128"], (one.repeat(16), one.repeat(1, 32))
    calls = {
        "SwizzleType 3 is not supported": lambda: with_swizzle(3, a, b, scale_a, scale_b),
        "needs 1024 elements with SwizzleType 1": lambda: with_swizzle(1, a, b, scale_a, scale_b),
        "may be transposed": lambda: with_swizzle(0, a, b, scale_a, scale_b.t()),
        "only MX scales can be swizzled": lambda: with_swizzle(2, a, b, one, one, 0),
        "these are BlockWise1x128": lambda: F.scaled_grouped_mm(
            a, b[None], ones[0], block, ones[1], block, offs=ends.int()
        ),
        "scale_a is on meta": lambda: torch._scaled_mm(a, b, one.to("meta"), one),
    }
    with override_scaled_mm():
        for message, call in calls.items():
            with pytest.raises(RuntimeError, match=message):
                call()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_takes_what_eager_mode_takes(real_device, backend):
    a, b, scale_a, scale_b = operands(real_device, ("row", "row"), 5, 7, 24, (E5M2, E4M3Z))
    b, row, ends = b.contiguous(), RECIPES["row"], torch.tensor([5], device=real_device).int()
    expected = oracle.product(a, b, scale_a, scale_b.t())[0]

    def products(a, b, of_a, of_b, stacked, flat_a, out):
        return (
            torch._scaled_mm(a, b, flat_a, of_b, out_dtype=BF16),
            torch._scaled_mm(a, b, of_a, of_b, out_dtype=BF16, out=out),
            F.scaled_mm(a, b, of_a, row, of_b, row),
            torch._scaled_grouped_mm(a, stacked, flat_a, of_b, ends),
            F.scaled_grouped_mm(a, stacked, flat_a, row, of_b, row, offs=ends),
        )

    # For the copy into `out`, Inductor would spend half a minute on building a kernel.
    out = None if backend == "inductor" else a.new_empty(5, 7, dtype=BF16)
    arguments = (a, b, scale_a, scale_b.t(), b[None], scale_a[:, 0], out)
    # torch 2.11 breaks the graph at F.scaled_mm, with or without the override.
    is_whole = "torch._scaled_mm_v2" in torch._dynamo.trace_rules.torch_c_binding_in_graph_functions
    with override_scaled_mm(), torch._inductor.config.patch(fx_graph_cache=False):
        for result in torch.compile(products, fullgraph=is_whole, backend=backend)(*arguments):
            oracle.assert_equal(result, expected)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="_scaled_mm"):  # Its wording differs between releases.
        torch.compile(products, fullgraph=is_whole, backend=backend)(*arguments)


@pytest.mark.parametrize("dims", [(2, 2), (2, 3), (3, 2), (3, 3)], ids=str)
def test_the_four_forms_of_grouped_products(real_device, dims):
    a = integers((2, 48, 48)[3 - dims[0] :], E4M3, real_device)
    b = integers((2, 48, 48)[3 - dims[1] :], E4M3, real_device).mT
    sizes = [(96,) if dims == (2, 2) else (2, 48) if dim == 3 else (48,) for dim in dims]
    scale_a, scale_b = (torch.randint(1, 3, size, device=real_device).float() for size in sizes)
    offs = None if dims == (3, 3) else torch.tensor([16, 48], dtype=torch.int32, device=real_device)

    parts = []
    for group, span in enumerate((slice(0, 16), slice(16, 48))):
        of_a, of_b = (x.view(-1, 48)[group % (x.numel() // 48)] for x in (scale_a, scale_b))
        x, y = (oracle.exact(z[group] if z.dim() == 3 else z) for z in (a, b))
        x, y = x * of_a.cpu()[:, None], y * of_b.cpu()
        forms = {(2, 3): x[span] @ y, (3, 2): x @ y[:, span], (2, 2): x[:, span] @ y[span]}
        parts.append(forms.get(dims, x @ y))
    expected = torch.stack(parts) if dims[0] == dims[1] else torch.cat(parts, dims[0] - 2)

    if real_device.type == "cuda":
        oracle.assert_equal(torch._scaled_grouped_mm(a, b, scale_a, scale_b, offs), expected)
    row = RECIPES["row"]
    with override_scaled_mm():
        oracle.assert_equal(torch._scaled_grouped_mm(a, b, scale_a, scale_b, offs), expected)
        oracle.assert_equal(
            F.scaled_grouped_mm(a, b, scale_a, row, scale_b, row, offs=offs), expected
        )
        traced = [x if x is None else x.to("meta") for x in (a, b, scale_a, scale_b, offs)]
        assert torch._scaled_grouped_mm(*traced).shape == expected.shape


def test_it_nests_and_ends():
    arguments = operands(torch.device("cpu"), ("tensor", "tensor"), 16, 16, 16)

    def is_ours():
        return len(observe(lambda: torch._scaled_mm(*arguments))) == 1

    lasting = override_scaled_mm()
    with override_scaled_mm():
        assert is_ours()
    assert is_ours()
    lasting.restore()
    assert not is_ours()


@pytest.mark.slow
@pytest.mark.parametrize(("value", "count"), [(" Enabled", 1), ("0", 0)])
def test_the_variable(value, count):
    script = """
import torch
from torch_fp8.tuning.steering import observe
x, one = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.ones(())
print(len(observe(lambda: torch._scaled_mm(x, x.t(), one, one))))"""
    assert output_of("-c", script, TORCH_FP8_OVERRIDE_SCALED_MM=value) == f"{count}\n"


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_torchaos_float8_linear_trains_on_it(real_device, tmp_path, recipe):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    from torch_fp8.tuning import recording

    wide = torch.nn.Sequential(torch.nn.Linear(72, 40, device=real_device))
    config = Float8LinearConfig.from_recipe_name(recipe)
    client = convert_to_float8_training(copy.deepcopy(wide), config=config)
    x, upstream = torch.randn(21, 72, device=real_device, requires_grad=True), torch.randn(21, 40)
    results = []
    with override_scaled_mm(), recording.record(tmp_path / "calls.json"):
        for model in (client, wide):
            y = model(x)
            results.append([y, *torch.autograd.grad(y, [x, model[0].weight], upstream.to(y))])
    assert recording.read(tmp_path / "calls.json").total() == 3
    for ours, exact in zip(*results, strict=True):
        assert_near(ours, exact, 0.15)


SPAWNING_PROGRAM = """
import multiprocessing, sys, torch

def multiply():
    x, one = torch.ones(3, 24).to(torch.float8_e5m2fnuz), torch.ones(())
    with torch.profiler.profile() as profile:
        y = torch._scaled_mm(x, x.t(), one, one, out_dtype=torch.float32)
    return y[0, 0].item(), "fp8::gemm" in {event.name for event in profile.events()}

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.apply(multiply))
"""


@pytest.mark.slow
def test_the_variable_reaches_a_spawned_worker_that_imports_only_torch(tmp_path):
    """The metadata is written here, so that the test needs no install. test_install.py has one."""
    entry_point = re.search(r'"torch.backends"]\n(.*)', (ROOT / "pyproject.toml").read_text())[1]
    (metadata := tmp_path / "torch_fp8-0.dist-info").mkdir()
    (metadata / "entry_points.txt").write_text("[torch.backends]\n" + entry_point.replace('"', ""))
    (program := tmp_path / "main.py").write_text(SPAWNING_PROGRAM)
    printed = output_of(program, TORCH_FP8_OVERRIDE_SCALED_MM="1", PYTHONPATH=str(ROOT))
    assert printed == "24.0 True\n"


def test_a_square_mx_scale_may_be_a_slice_of_longer_rows(real_device):
    a, b, scale_a, scale_b = operands(real_device, ("mx", "mx"), 4, 4, 128)
    longer = torch.cat([scale_a.view(torch.uint8)] * 2, 1).view(scale_a.dtype)
    with override_scaled_mm():
        result = torch._scaled_mm(a, b, longer[:, :4], scale_b, out_dtype=FP32)
    oracle.assert_equal(result, oracle.product(a, b, scale_a, scale_b.t())[0])
