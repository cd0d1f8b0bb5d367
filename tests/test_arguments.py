"""What every operator asks of its tensors: one device, and an `out` with memory of its own."""

import random
import re

import oracle
import pytest
import torch
from growth import grows_in_step
from oracle import BF16, E4M3, FP32
from samples import integers
from test_library_contract import examples
from torch.utils._pytree import tree_flatten, tree_unflatten

from torch_fp8 import gemm, gemm_list, grouped_gemm, ops


def test_the_examples_cover_every_overload():
    names = torch._C._dispatch_get_all_op_names()
    assert {x.name() for x, _, _ in examples("cpu")} == {x for x in names if x.startswith("fp8::")}


def assert_any_one_tensor_is_refused_on(other, device):
    refused = 0
    for operator, *call in examples(device):
        leaves, layout = tree_flatten(call)
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        for place in places if len(places) > 1 else []:
            moved = [leaf.to(other) if i == place else leaf for i, leaf in enumerate(leaves)]
            arguments, keywords = tree_unflatten(moved, layout)
            with pytest.raises(
                RuntimeError, match=r"fp8::\w+: \S+ is on \S+, but \S+ is on"
            ) as info:
                operator(*arguments, **keywords)
            assert f"on {other}" in str(info.value) and f"on {device}" in str(info.value)
            refused += 1
    assert refused


def test_a_meta_tensor_among_real_ones_is_refused(real_device):
    assert_any_one_tensor_is_refused_on("meta", real_device)


def test_a_cpu_tensor_among_a_gpus_is_refused(gpu):
    assert_any_one_tensor_is_refused_on("cpu", gpu)


def test_meta_tensors_alone_give_a_meta_result():
    a = torch.empty(3, 16, dtype=E4M3, device="meta")
    assert gemm(a, a.t(), torch.empty(1, device="meta")).is_meta


def test_an_input_in_the_memory_of_out_is_refused(real_device):
    a, out = integers((16, 16), BF16, real_device), integers((16, 16), BF16, real_device)
    ends, other = torch.tensor([16], device=real_device), torch.empty_like(out)
    calls = [
        ("out overlaps addend", lambda: gemm(a, a, addend=out.t(), out=out)),
        ("out overlaps addend", lambda: gemm(a, a, addend=out[0], out=out)),
        ("out overlaps addend", lambda: gemm(a, a, addend=out.view(torch.float16), out=out)),
        ("out overlaps bias", lambda: gemm(a, a, bias=out[0], out=out)),
        ("out overlaps scale_a", lambda: gemm(a, a, out[:, :1], out=out)),
        ("out overlaps scale_b", lambda: gemm(a, a, None, out[-1], out=out)),
        ("out overlaps scale_out", lambda: gemm(a, a, scale_out=out[3, 3], out=out)),
        ("out overlaps a", lambda: gemm(out, a, out=out)),
        ("out overlaps bias", lambda: grouped_gemm(a, a[None], ends, bias=out[:1], out=out)),
        (
            "out overlaps offsets",
            lambda: grouped_gemm(a, a[None], out.view(ends.dtype)[0, :1], out=out),
        ),
        ("out[0] overlaps a[1]", lambda: gemm_list([a, out], [a, a], out=[out, other])),
        ("out[1] overlaps b[0]", lambda: gemm_list([a, a], [out, a], out=[other, out])),
        ("out[1] overlaps out[0]", lambda: gemm_list([a, a[1:]], [a, a], out=[out, out[1:]])),
        ("overlaps itself", lambda: gemm(a, a, out=out.as_strided((16, 16), (8, 1)))),
    ]
    before = out.clone()
    for message, call in calls:
        with pytest.raises(RuntimeError, match=re.escape(message)):
            call()
    oracle.assert_same_bits(out, before)


def test_slices_of_one_buffer_that_share_no_element_work(device):
    b = integers((32, 32), BF16, device)
    for of_a, of_out in [(slice(32), slice(32, 64)), (slice(1, 64, 2), slice(0, 64, 2))]:
        buffer = integers((19, 64), BF16, device)
        a, out = buffer[:, of_a], buffer[:, of_out]
        before, expected = a.clone(), oracle.product(a, b)[0] + oracle.exact(out)
        oracle.assert_equal(gemm(a, b, addend=out, out=out), expected)
        oracle.assert_same_bits(a, before)


def test_a_lazy_clone_does_not_overlap_its_source():
    a = torch.ones(16, 16, dtype=BF16)
    oracle.assert_equal(gemm(a, a, out=torch._lazy_clone(a)), torch.full((16, 16), 16))
    oracle.assert_equal(a, torch.ones(16, 16))


def test_exactly_the_views_that_share_a_byte_are_refused():
    draw, buffer, refusals = random.Random(0), torch.zeros(512, dtype=torch.uint8), 0

    def view(rows, columns, dtype, pitch):
        strides = draw.choice([(pitch, 1), (1, pitch), (pitch, 2), draw.choices(range(12), k=2)])
        layout = ((rows, columns), strides, draw.randrange(160 // dtype.itemsize))
        first = torch.arange(0, 512, dtype.itemsize).as_strided(*layout).flatten().tolist()
        addresses = [start + i for start in first for i in range(dtype.itemsize)]
        return buffer.view(dtype).as_strided(*layout), addresses

    for _ in range(3000):
        a, b, out, read, written = [], [], [], set(), []
        pitch = draw.choice([12, 16, 24, 40])
        for _ in range(draw.randint(1, 3)):
            m, n, k = draw.choices([1, 2, 3], k=3)
            dtype = draw.choice([E4M3, BF16, FP32])
            x, of_x = view(m, k, E4M3, pitch)
            y, of_y = view(m, n, dtype, pitch // dtype.itemsize)
            a, b, out = [*a, x], [*b, torch.zeros(k, n, dtype=E4M3)], [*out, y]
            read, written = read | set(of_x), written + of_y
        if len(set(written)) == len(written) and read.isdisjoint(written):
            gemm_list(a, b, out=out)
            continue
        refusals += 1
        with pytest.raises(RuntimeError, match="overlaps"):
            gemm_list(a, b, out=out)
    assert 500 < refusals < 2500


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_check_of_a_list_takes_linear_time(interleaved):
    """Column slices are the hard case, because each spans all the others."""

    def make_call(count):
        buffer = torch.ones(2, 4 * count, dtype=BF16)
        slices = buffer.view(2, 2, -1).unbind(2) if interleaved else buffer.split(2, 1)
        b = [torch.ones(2, 2, dtype=BF16)] * count
        return lambda: gemm_list(slices[::2], b, out=slices[1::2])

    assert grows_in_step(make_call, 1_000)


def test_a_gpus_lack_of_memory_has_torchs_class():
    def allocate():
        raise RuntimeError("fp8::gemm: CUDA out of memory. Tried to allocate a tensor.")

    with pytest.raises(torch.OutOfMemoryError, match="fp8::gemm"):
        ops._call(allocate)
