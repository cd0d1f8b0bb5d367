"""Two gloo processes against one process."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from oracle import BF16, E4M3, FP32, assert_same_bits
from samples import integers, scale_for

import torch_fp8
from torch_fp8.recipes import CODE_DTYPES, WEIGHT_LAYOUTS

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


def _in_group(rank, path, checks):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    mesh = dist.init_device_mesh("cpu", (2,))
    for check in checks:
        torch.manual_seed(0)
        check(mesh)
    dist.destroy_process_group()


def operators(mesh):
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

    def spread(x, dim=None):
        place = Replicate() if dim is None else Shard(dim)
        return distribute_tensor(x, mesh, [place], src_data_rank=None)

    for covers in [("tensor", "tensor"), ("row", "row"), ("1x128", "128x128"), ("mx", "mx")]:
        a, b = integers((2, 7, 512), E4M3, CPU), integers((256, 512), E4M3, CPU)
        scales = scale_for(a.shape, covers[0], CPU), scale_for(b.shape, covers[1], CPU).t()
        expected = torch_fp8.gemm(a, b.t(), *scales, out_dtype=FP32)
        for dims, place in {
            (0, None): Shard(0),
            (1, None): Shard(1),
            (None, 1): Shard(2),
            (2, 0): Partial(),
        }.items():
            sharded = spread(a, dims[0]), spread(b.t(), dims[1]), *map(spread, scales)
            result = torch_fp8.gemm(*sharded, out_dtype=FP32)
            assert result.placements == (place,), (covers, dims)
            assert_same_bits(result.full_tensor(), expected)

    # Halves of 384 would cut a block, and an activation needs the whole sum.
    a, b, bias = integers((4, 384), BF16, CPU), integers((384, 384), BF16, CPU), torch.randn(384)
    scale = scale_for(b.shape, "128x128", CPU)
    for dims, extras in [((1, 0), (scale, None, FP32)), ((None, 1), (scale, bias, FP32, "relu"))]:
        placed = [spread(x) if isinstance(x, torch.Tensor) else x for x in extras]
        result = torch_fp8.gemm(spread(a, dims[0]), spread(b, dims[1]), None, *placed)
        assert_same_bits(result.full_tensor(), torch_fp8.gemm(a, b, None, *extras))

    x = torch.randn(256, 512)
    for scaling, dim in itertools.product(["tensor", "row", "1x128", "128x128", "mx"], (0, 1)):
        data, scale = torch_fp8.quantize(spread(x, dim), E4M3, scaling)
        assert data.placements[0].is_shard(dim) == (
            scaling != "tensor" and (scaling, dim) != ("row", 1)
        )
        expected = torch_fp8.quantize(x, E4M3, scaling)
        restored = torch_fp8.cast(data, FP32, scale).full_tensor()
        assert_same_bits(restored, torch_fp8.cast(expected[0], FP32, expected[1]))

    a, b, ends = (
        integers((9, 64), E4M3, CPU),
        integers((2, 64, 32), E4M3, CPU),
        torch.tensor([4, 9]),
    )
    for dims in [(None, 2), (1, 1)]:
        result = torch_fp8.grouped_gemm(spread(a, dims[0]), spread(b, dims[1]), spread(ends))
        assert_same_bits(result.full_tensor(), torch_fp8.grouped_gemm(a, b, ends))
    a, b = a.bfloat16(), b.bfloat16()  # Shards of K are gathered, and gloo cannot send FP8.
    for dims in [(0, None), (None, 1), (1, 0)]:
        result = torch_fp8.grouped_gemm(spread(a, dims[0]), spread(b[0], dims[1]), spread(ends))
        assert_same_bits(result.full_tensor(), torch_fp8.grouped_gemm(a, b[0], ends))


def fused_operators(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def spread(x, dim=None):
        place = Replicate() if dim is None else Shard(dim)
        return distribute_tensor(x, mesh, [place], src_data_rank=None)

    def compare(results, expected, dim):
        """Shards along other dimensions than the rows' may end up as either."""
        results, expected = (x if isinstance(x, tuple) else (x,) for x in (results, expected))
        for result, right in zip(results, expected, strict=True):
            assert dim not in (0, 1) or result.placements == (Shard(dim),)
            local = result.to_local()
            if (place := result.placements[0]).is_shard():
                right = right.chunk(2, place.dim)[mesh.get_rank()]
            assert_same_bits(local, right)

    a, b, bias = integers((2, 7, 256), BF16, CPU), integers((256, 512), BF16, CPU), torch.randn(512)
    scales = scale_for(a.shape, "1x128", CPU), scale_for((512, 256), "128x128", CPU).t()
    for out_scaling, dims in itertools.product(
        [None, "1x128", "mx"], [(0, None), (1, None), (None, 1), (2, 0)]
    ):
        placed = spread(a, dims[0]), spread(b, dims[1]), *map(spread, (*scales, bias))
        results = torch_fp8.gated_gemm(*placed, "relu", None, out_scaling)
        expected = torch_fp8.gated_gemm(a, b, *scales, bias, "relu", None, out_scaling)
        compare(results, expected, dims[0])

    x, residual, weight = torch.randn(2, 7, 256), torch.randn(2, 7, 256), torch.randn(256)
    for scaling, dim, added in itertools.product(["row", "mx"], range(3), [None, residual]):
        placed = None if added is None else spread(added, dim)
        results = torch_fp8.norm_quantize(spread(x, dim), spread(weight), 1e-6, placed, scaling)
        compare(results, torch_fp8.norm_quantize(x, weight, 1e-6, added, scaling), dim)


def mlp(hidden, **options):
    layers = (torch.nn.Linear(256, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, 96))
    return torch_fp8.convert(torch.nn.Sequential(*layers), **options)


def tensor_parallel(mesh):
    from torch.distributed.tensor.parallel import parallelize_module

    from torch_fp8.nn.parallel import ColumnParallel, RowParallel

    def parallel(model, **styles):
        plan = styles or {"0": ColumnParallel(), "2": RowParallel()}
        return parallelize_module(copy.deepcopy(model), mesh, plan)

    x = torch.randn(3, 5, 256, requires_grad=True)
    upstream = torch.randn(3, 5, 96)
    # Where each rank's scales are those of one process, only the order of additions differs.
    for options, error in [
        ({"scaling": "block"}, 1e-5),
        ({"scaling": "mx"}, 1e-5),
        ({"weight_only": True}, 1e-5),
        ({"scaling": "row"}, 0.05),
        ({"scaling": "block", "training": True}, 1e-5),
    ]:
        model = mlp(512, **options)
        outputs = [run(x) for run in (parallel(model), model)]
        gradients = [torch.autograd.grad(y, x, upstream)[0] for y in outputs]
        for ours, single in (outputs, gradients):
            assert ((ours - single).norm(dim=-1) <= error * single.norm(dim=-1)).all(), options

    model = mlp(384, scaling="block")
    gathered = ColumnParallel(output_layouts=dist.tensor.Replicate())
    torch.testing.assert_close(parallel(model, **{"0": gathered})[0](x), model[0](x))
    with pytest.raises(ValueError, match="cuts a scale's block of 128"):
        parallel(model)(x)


class Mixture(torch.nn.Module):
    def __init__(self):
        from models import tiny

        super().__init__()
        self.block = torch_fp8.convert(tiny("mixtral"), "block", training=True).model.layers[0].mlp

    def forward(self, x):
        return x + self.block(x[None])[0]


def fully_sharded(mesh):
    from torch.distributed.fsdp import fully_shard

    single = mlp(128, scaling="row", training=True)
    single.insert(0, Mixture())
    sharded = copy.deepcopy(single)
    for module in (sharded[0].block.experts, sharded[1], sharded[3], sharded):
        fully_shard(module, mesh=mesh)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (single, sharded)]
    for batches in torch.randn(3, 2, 16, 256):
        for batch in batches:
            (single(batch).square().mean() / 2).backward()
        sharded(batches[mesh.get_rank()]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for ours, expected in zip(sharded.parameters(), single.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor(), expected)


def scaled_tensors(mesh):
    """torch's own styles and FSDP2, on a model from `quantize_model`."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    x, upstream = torch.randn(5, 256, requires_grad=True), torch.randn(5, 96)
    # Halves of 384 cut a block, and 129 has no halves. Such shards run wide and round otherwise,
    # which could flip the gradient of a ReLU.
    for scaling, hidden in itertools.product(WEIGHT_LAYOUTS, [512, 384, 129]):
        layers = (torch.nn.Linear(256, hidden), torch.nn.GELU(), torch.nn.Linear(hidden, 96))
        single = torch_fp8.quantize_model(torch.nn.Sequential(*layers), scaling, weight_only=True)
        models = [fully_shard(copy.deepcopy(single), mesh=mesh, reshard_after_forward=True)]
        if hidden % 2 == 0:
            styles = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            models.append(parallel.parallelize_module(copy.deepcopy(single), mesh, styles))
        expected = single(x)
        gradient = torch.autograd.grad(expected, x, upstream)[0]
        for model in models:
            case = (scaling, hidden, type(model).__name__)
            if hidden == 512:
                local = model[0].weight.to_local()
                assert local.frozen.shape == (256, 256), case
            if scaling in CODE_DTYPES and hidden % 2 == 0:
                local = model[2].weight.to_local()
                shard = single[2].weight.chunk(2, model[2].weight.placements[0].dim)[
                    mesh.get_rank()
                ]
                assert torch.equal(local + 0, shard + 0), case
            (y := model(x)).backward(upstream)
            assert (y - expected).norm() < 0.01 * expected.norm(), case
            assert (x.grad - gradient).norm() < 0.01 * gradient.norm(), case
            x.grad = None


def test_two_processes(tmp_path, monkeypatch):
    """The checks share their processes, which take longer to start than most take to run."""
    checks = [operators, fused_operators, tensor_parallel, fully_sharded, scaled_tensors]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_in_group, (tmp_path / "meeting", checks), nprocs=2)
