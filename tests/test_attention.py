"""Attention, its paged form and the cache, against float64 on the dequantised inputs."""

import oracle
import pytest
import torch
from oracle import BF16, E4M3, E4M3Z, E5M2, E5M2Z, FP8, FP16, FP32
from processes import output_of
from samples import normal

import torch_fp8
from torch_fp8 import append_to_cache, attention, attention_reference, paged_attention


def dequantized(x, scale):
    return oracle.exact(x) * (1 if scale is None else oracle.exact(scale))


def one_sequence(q, k, v, keys, causal=False, softmax_scale=None, **more):
    """[heads, tokens, size], query by query. Also the result for the values' magnitudes."""
    out, tokens = torch.zeros(2, *q.shape, dtype=torch.float64), q.shape[1]
    sinks = oracle.exact(more["sinks"]) if "sinks" in more else None
    for token in range(tokens):
        own = k.shape[1] - tokens + token
        window = more.get("window", 1 << 40)
        if not (seen := [j for j in keys if not causal or own - window < j <= own]):
            continue
        scores = (q[:, token].unflatten(0, (len(k), -1)) @ k[:, seen].mT).flatten(0, 1)
        scores *= softmax_scale or q.shape[2] ** -0.5
        if cap := more.get("soft_cap"):
            scores = cap * (scores / cap).tanh()
        scores = scores if sinks is None else torch.cat([scores, sinks[:, None]], 1)
        weights, values = scores.softmax(1)[:, : len(seen)].unflatten(0, (len(k), -1)), v[:, seen]
        out[:, :, token] = torch.stack([weights @ values, weights @ values.abs()]).flatten(1, 2)
    return out


def assert_right(result, expected):
    """A GPU rounds each weight to bf16. The rest is fp32's error in the scores."""
    is_cpu = torch_fp8.devices.target_of(result.device).name in ("portable", "avx2", "avx512")
    oracle.assert_within(result, expected[0], (2.0**-14 + 2.0**-8 * (not is_cpu)) * expected[1])


def check(q, k, v, *scales, key_lengths=None, key_starts=None, out_dtype=FP32, **options):
    wide = [dequantized(*each) for each in zip((q, k, v), (*scales, *[None] * 3), strict=False)]
    expected = []
    for i, (queries, keys, values) in enumerate(zip(*wide, strict=True)):
        end = k.shape[2] if key_lengths is None else min(max(int(key_lengths[i]), 0), k.shape[2])
        seen = range(0 if key_starts is None else max(int(key_starts[i]), 0), end)
        expected.append(one_sequence(queries, keys[:, :end], values[:, :end], seen, **options))
    options |= {"key_lengths": key_lengths, "key_starts": key_starts, "out_dtype": out_dtype}
    for function in (attention, attention_reference.attention):
        assert_right(function(q, k, v, *scales, **options), torch.stack(expected, 1))


def operands(device, heads, tokens, keys, size, types=(BF16, E4M3, E4M3), batch=1):
    shapes = [(batch, heads[0], tokens, size), *[(batch, heads[1], keys, size)] * 2]
    return [normal(shape, dtype, device) for shape, dtype in zip(shapes, types, strict=True)]


def scale_like(x, device):
    return (torch.rand(*x.shape[:-1], 1) + 0.5).to(device)


@pytest.mark.parametrize(
    ("size", "types"),
    [
        (64, (BF16, E4M3, E5M2)),
        (48, (FP16, E4M3Z, E5M2Z)),
        (128, (FP16, E4M3, E4M3Z)),
        (80, (E4M3, E5M2Z, E4M3)),
        (256, (BF16, E5M2, E4M3)),
        (192, (FP16, E4M3, E4M3)),
    ],
    ids=str,
)
@pytest.mark.parametrize("tokens", [35, 5], ids=["prefill", "decode"])
def test_causal_with_a_scale_for_each_token(device, tokens, size, types):
    q, k, v = operands(device, (2, 1), tokens, 77 if tokens > 5 else 150, size, types)
    check(q, k, v, *(scale_like(x, device) for x in (q, k, v)), causal=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "window": 5},
        {"causal": True, "window": 1, "softmax_scale": -0.3},
        {"soft_cap": 2.0},
        {"soft_cap": 5000.0, "softmax_scale": 1.0},
        {"causal": True, "sinks": [1.0, -torch.inf, 30.0, -2.0]},
        {"out_dtype": BF16},
        {"out_dtype": FP16},
    ],
    ids=str,
)
def test_options(device, options):
    if "sinks" in options:
        options = options | {"sinks": torch.tensor(options["sinks"], device=device)}
    for tokens in (9, 2):  # A few have a kernel of their own.
        check(*operands(device, (4, 2), tokens, 70, 32), **options)


@pytest.mark.parametrize("out_dtype", [FP32, BF16], ids=oracle.name)
def test_decoding_splits_the_keys(device, out_dtype):
    """The second sequence leaves some parts with no keys, and the third all."""
    q, k, v = operands(device, (3, 1), 1, 530, 64, batch=3)
    options = {"key_lengths": torch.tensor([530, 3, 0], device=device), "out_dtype": out_dtype}
    sinks = torch.tensor([0.5, -torch.inf, 3], device=device)
    check(q, k, v, None, scale_like(k[:, :, :1], device), causal=True, sinks=sinks, **options)


@pytest.mark.parametrize("tokens", [6, 17])
def test_ragged_batches_never_read_the_other_slots(device, tokens):
    """Some queries stand before their sequence's first key, and give zeros."""
    q, k, v = operands(device, (2, 2), tokens, 80, 16, batch=4)
    starts, lengths = [0, 67, -5, 30], [3, 71, 1000, 20]
    scale = scale_like(k, device)
    for i, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        for unused in (slice(max(start, 0)), slice(length, None)):
            for x in (k.view(torch.uint8), v.view(torch.uint8)):
                x[i, :, unused] = 0x7F
            scale[i, :, unused] = torch.nan
    bounds = {
        "key_starts": torch.tensor(starts, device=device),
        "key_lengths": torch.tensor(lengths, dtype=torch.int32, device=device),
    }
    check(q, k, v, None, scale, scale, causal=True, **bounds)


@pytest.mark.parametrize("tokens", [3, 17])
def test_extreme_scales_and_scores(device, tokens):
    q, k, v = operands(device, (1, 1), tokens, 70, 16)
    scale_v = torch.logspace(-30, 30, 70, device=device).view(70, 1)
    scales = [torch.tensor(x, device=device) for x in (2.0**-70, 2.0**72)]
    check(q, k, v, *scales, scale_v.flip(0))


def test_huge_equal_scores_share_the_weight(real_device):
    q, k, v = operands(real_device, (1, 1), 40, 400, 64)
    k = k[:, :, :1].expand_as(k)
    with torch_fp8.batch_invariant():
        usual = attention(q, k, v, out_dtype=FP32)
        q[:, :, ::2] *= 2.0**32
        result = attention(q, k, v, out_dtype=FP32)
    means = torch.stack([oracle.exact(v), oracle.exact(v).abs()]).mean(-2, keepdim=True)
    assert_right(result, means.expand(2, *q.shape))
    assert torch.equal(result[:, :, 1::2], usual[:, :, 1::2])


def test_scores_that_keep_rising(real_device):
    """On sm_90, a row's shift lags behind its largest score."""
    q, k, v = operands(real_device, (2, 1), 20, 900, 32)
    check(q, k, v, None, torch.linspace(0.1, 9, 900, device=real_device)[:, None])


def test_a_nan_key_spoils_only_the_queries_that_see_it(device):
    q, k, v = operands(device, (1, 1), 4, 4, 16)
    k.view(torch.uint8)[..., 2, 0] = 0x7F
    result = attention(q, k, v, causal=True)
    assert result[0, 0, :2].isfinite().all() and result[0, 0, 2:].isnan().all()


@pytest.mark.parametrize("tokens", [4, 20])
def test_a_values_infinite_scale_spoils_only_the_queries_that_see_it(device, tokens):
    q, k, v = operands(device, (1, 1), tokens, tokens, 16)
    scale = scale_like(v, device)
    scale[..., 2, :] = torch.inf
    result = attention(q, k, v, None, None, scale, causal=True)
    assert result[0, 0, :2].isfinite().all() and not result[0, 0, 2:].isfinite().any()


def test_any_strides(real_device):
    q, k, v = operands(real_device, (4, 2), 5, 20, 32, batch=2)
    expected = attention(q, k, v)
    for change in (
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.mT.contiguous().mT,
        lambda x: x.new_empty(*x.shape[:-1], 35)[..., 1:33].copy_(x),
    ):
        oracle.assert_same_bits(attention(*map(change, (q, k, v))), expected)


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (1, 0, 3, 4), (1, 2, 0, 4), (1, 2, 3, 0)], ids=str)
def test_empty_sizes(real_device, shape):
    batch, heads, tokens, keys = shape
    q, k, v = operands(real_device, (heads, heads), tokens, keys, 16, batch=batch)
    for function in (attention, attention_reference.attention):
        oracle.assert_equal(function(q, k, v), torch.zeros(q.shape))


def paged(device, page_size, counts, lengths, heads=(4, 2), size=32):
    """A cache with its tokens before its heads, and NaN wherever no sequence has a key."""
    width = -(-max(lengths) // page_size)
    table = torch.randperm(len(lengths) * width + 2)[:-2].view(-1, width).int()
    shape = (len(lengths) * width + 2, page_size, heads[1], size)
    caches = (
        torch.full((2, *shape), 0x7F, dtype=torch.uint8, device=device).view(E4M3).transpose(2, 3)
    )
    scales = torch.full((2, *caches.shape[1:-1], 1), torch.nan, device=device)
    slots = [
        table[i, j // page_size] * page_size + j % page_size
        for i, n in enumerate(lengths)
        for j in range(n)
    ]
    new = normal((2, len(slots), heads[1], size), BF16, device)
    append_to_cache(*new, *caches, torch.stack(slots).to(device), None, None, *scales)
    q = normal((sum(counts) + 2, heads[0], size), BF16, device)
    integers = (table, torch.tensor(counts).cumsum(0), torch.tensor(lengths))
    return (q, *caches, *(x.to(device) for x in integers), None, *scales)


def expected_paged(q, k, v, table, ends, lengths, causal=True, **options):
    """For q, k and v in float64."""
    page_size, table, ends = k.shape[2], table.cpu().long(), ends.tolist()
    expected = torch.zeros(2, *q.shape, dtype=torch.float64)
    lengths = lengths.clamp(0, table.shape[1] * page_size).tolist()
    for pages, tokens, length in zip(table, map(slice, [0, *ends], ends), lengths, strict=True):
        keys, values = (x[pages % len(k)].transpose(0, 1).flatten(1, 2)[:, :length] for x in (k, v))
        seen = [j for j in range(length) if 0 <= pages[j // page_size] < len(k)]
        rows = one_sequence(q[tokens].transpose(0, 1), keys, values, seen, causal, **options)
        expected[:, tokens] = rows.transpose(1, 2)
    return expected


def check_paged(arguments, **options):
    wide = map(dequantized, arguments[:3], arguments[6:])
    expected = expected_paged(*wide, *arguments[3:6], **options)
    for function in (paged_attention, attention_reference.paged_attention):
        assert_right(function(*arguments, out_dtype=FP32, **options), expected)


@pytest.mark.parametrize("page_size", [8, 24, 128])
def test_prefill_and_decoding_in_one_paged_call(device, page_size):
    check_paged(paged(device, page_size, [1, 0, 35, 2], [70, 5, 41, 2]))


@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_prefill_of_whole_tiles_and_many_steps(real_device, size):
    q, k, v = operands(real_device, (4, 1), 50, 650, size)
    scales = [scale_like(x, real_device) for x in (q, k, v)]
    check(q, k, v, None, *scales[1:], causal=True)
    with torch_fp8.batch_invariant():  # With no split, every ring of stages wraps round.
        check(q, k, v, *scales, causal=True)
        check_paged(paged(real_device, 16, [50, 1], [650, 300], (4, 1), size))


@pytest.mark.parametrize("size", [48, 128, 256])
def test_a_long_prefill(gpu, size):
    """On sm_90, keys that so many tiles share are widened once."""
    q, k, v = operands(gpu, (8, 2), 300, 430, size, batch=2)
    scales = [scale_like(x, gpu) for x in (q, k, v)]
    k.view(torch.uint8)[1, :, :9] = v.view(torch.uint8)[1, :, 400:] = 0x7F
    starts, lengths = (torch.tensor(x, device=gpu) for x in ([0, 9], [430, 400]))
    with torch_fp8.batch_invariant():
        for options in ({}, {"causal": True, "window": 70}):
            check(q, k, v, *scales, key_starts=starts, key_lengths=lengths, **options)
        check_paged(paged(gpu, 16, [270, 0, 150], [530, 5, 150], (8, 1), size))


@pytest.mark.parametrize(("sequences", "dtype", "size"), [(5, BF16, 128), (14, FP16, 64)], ids=str)
def test_a_prefill_with_more_tiles_than_blocks(gpu, sequences, dtype, size):
    """On sm_90 a block takes one after another, and some of them have no keys."""
    q, k, v = operands(gpu, (16, 4), 260, 300, size, (dtype, E4M3, E4M3), sequences)
    lengths = torch.linspace(0, 300, sequences, device=gpu).int()
    check(q, k, v, None, scale_like(k, gpu), scale_like(v, gpu), key_lengths=lengths, causal=True)


@pytest.mark.parametrize(("tokens", "size"), [(40, 64), (40, 256), (260, 128)])
@pytest.mark.parametrize("keys", [500, 1100], ids=["whole", "split"])
def test_a_prefill_with_a_scale_for_each_head(gpu, tokens, size, keys):
    """On sm_90 its steps load no scales. A sequence with no keys may have any."""
    q, k, v = operands(gpu, (8, 2), tokens, keys, size, batch=3)
    scale_k, scale_v = (scale_like(x[:, :, :1], gpu) for x in (k, v))
    scale_k[0, 0] *= -1
    scale_k[2] = scale_v[2] = torch.nan
    lengths, sinks = torch.tensor([keys, 300, 0], device=gpu), torch.randn(8, device=gpu)
    check(q, k, v, scale_like(q, gpu), scale_k, scale_v, key_lengths=lengths, causal=True)
    check(q, k, v, None, scale_k, scale_v, key_lengths=lengths, sinks=sinks)
    check(q, k, v, None, scale_k, scale_v, key_lengths=lengths, soft_cap=2.0)
    *arguments, _, _ = paged(gpu, 16, [tokens, 0, 30], [keys, 5, 30], (8, 2), size)
    by_page = [scale_like(x[:, :, :1], gpu) for x in arguments[1:3]]
    for of_k, of_v in ((scale_k[1], scale_v[1]), by_page):
        check_paged((*arguments, of_k / 128, of_v))  # The cache's codes reach 448.


def test_a_tiny_scale_of_all_values(gpu):
    """There are enough heads that the keys are not split."""
    q, k, v = operands(gpu, (160, 1), 128, 1 << 20, 16)
    v, scale = torch.full_like(v, 256.0), torch.tensor(2.0**-126 * 1.3, device=gpu)
    result = attention(q * 0, k, v, None, None, scale, out_dtype=FP32)
    torch.testing.assert_close(result, (256 * scale).expand_as(result), rtol=2.0**-8, atol=0)


def test_masked_pages_give_zeros_whatever_the_scale(real_device):
    q, k, v, table, *rest = paged(real_device, 16, [40], [300])[:6]
    scale, sinks = (torch.full((n,), x, device=real_device) for n, x in ((1, torch.nan), (4, 1.0)))
    result = paged_attention(q, k, v, table * 0 - 1, *rest, None, None, scale, sinks=sinks)
    oracle.assert_equal(result, torch.zeros(q.shape))


def test_a_prefill_whose_widened_keys_outgrow_the_workspace(gpu):
    """One head at a time gives the same bits, and is widened whole."""
    q, k, v = operands(gpu, (20, 5), 9000, 26000, 128)
    scales, sinks = [scale_like(x, gpu) for x in (q, k, v)], torch.randn(20, device=gpu)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    whole = attention(q, k, v, *scales, causal=True, sinks=sinks)
    assert torch.cuda.max_memory_allocated() - before <= whole.nbytes + (66 << 20)
    for head in range(5):
        own = [x.chunk(5, 1)[head] for x in (q, k, v, *scales)]
        alone = attention(*own, causal=True, sinks=sinks.chunk(5)[head])
        assert torch.equal(alone, whole.chunk(5, 1)[head])


def test_paged_decoding_splits_the_keys(device):
    check_paged(paged(device, 16, [1], [520], (2, 1), 16))


def test_a_bad_block_table_masks_its_keys(device):
    arguments = paged(device, 8, [2, 1], [30, 30])
    arguments[3][0, 1], arguments[3][1, 0], arguments[3][1, 3] = -1, len(arguments[1]), 2**31 - 1
    check_paged(arguments)


def test_pages_before_the_window_may_be_reused(device):
    arguments = paged(device, 8, [3], [45])
    for cache in arguments[1:3]:
        cache.view(torch.uint8)[arguments[3][0, :4].long()] = 0x7F
    check_paged(arguments, window=11)


def outs_like(expected):
    """Each is part of a buffer of NaN. The last two do not suit the kernels' stores."""
    *rows, size = expected.shape
    for extra, view in [
        (0, lambda x: x.view(*reversed(rows), size).permute(*reversed(range(len(rows))), -1)),
        (6, lambda x: x[..., 2 : 2 + size]),
        (3, lambda x: x[..., 1 : 1 + size]),
        (size, lambda x: x[..., ::2]),
    ]:
        buffer = expected.new_full((*rows, size + extra), torch.nan)
        yield buffer, view(buffer)


def check_out(function, *arguments, out_dtype):
    expected = function(*arguments, out_dtype=out_dtype)
    for buffer, out in outs_like(expected):
        assert function(*arguments, out=out) is out
        oracle.assert_same_bits(out, expected)
        assert buffer.isfinite().sum() == out.numel()


@pytest.mark.parametrize(("tokens", "keys"), [(9, 20), (1, 530), (2, 0)])
def test_out_with_any_strides(device, tokens, keys):
    check_out(attention, *operands(device, (2, 1), tokens, keys, 16, batch=2), out_dtype=BF16)


@pytest.mark.parametrize(("counts", "lengths"), [([19, 1], [20, 5]), ([1], [520])], ids=str)
def test_paged_out_with_any_strides(device, counts, lengths):
    check_out(paged_attention, *paged(device, 8, counts, lengths, (2, 1), 16), out_dtype=FP32)


def test_the_reference_back_end_writes_to_out():
    script = """
import torch, torch_fp8
q, out = torch.ones(1, 1, 8, 16).bfloat16(), torch.zeros(2, 1, 1, 8, 16)
k, one = q.to(torch.float8_e4m3fn), torch.ones(1, dtype=torch.int32)
torch_fp8.attention(q, k, k, out=out[0])
torch_fp8.paged_attention(q[0], k, k, one[None] - 1, one, one, out=out[1, 0])
print(out.unique().tolist())"""
    assert output_of("-c", script, TORCH_FP8_BACKEND="reference") == "[1.0]\n"


def test_bad_offsets_and_lengths_stay_in_bounds(device):
    """The simulator checks every access."""
    q, k, v, table, _, _, _, *scales = paged(device, 8, [2, 2, 2], [16, 16, 16])
    bad = torch.tensor([1 << 40, -3, 5], device=device)
    assert paged_attention(q, k, v, table, bad, bad.flip(0), None, *scales).shape == q.shape


@pytest.mark.parametrize("dtype", FP8, ids=oracle.name)
@pytest.mark.parametrize("is_static", [False, True])
def test_append_to_cache(device, dtype, is_static):
    new = normal((2, 5, 3, 144), FP16, device)
    slots, kept = torch.tensor([9, -1, 0, 16, 15], device=device), [0, 2, 4]
    static = torch.tensor([0.001, 0.5, 3.0], device=device).view(3, 1, 1)
    values = oracle.exact(new).float()[:, kept]
    largest = torch.tensor(torch.finfo(dtype).max)
    scale = static.cpu()[..., 0] if is_static else values.abs().amax(-1, keepdim=True) / largest
    expected = torch.ones(2, 16, 3, 144, dtype=torch.uint8)
    expected[:, [9, 0, 15]] = oracle.bits(oracle.rounded((values / scale).numpy(), dtype))
    for function in (append_to_cache, attention_reference.append_to_cache):
        caches = torch.ones(2, 2, 3, 8, 144, dtype=torch.uint8, device=device)
        found = torch.zeros(2, 2, 3, 8, 1, device=device)
        scales = (static, static) if is_static else (None, None, *found)
        function(*new, *caches.view(dtype), slots, *scales)
        assert torch.equal(caches.cpu().transpose(2, 3).flatten(1, 2), expected)
        if not is_static:
            assert torch.equal(found.cpu().transpose(2, 3).flatten(1, 2)[:, [9, 0, 15]], scale)
            assert found.count_nonzero() == scale.numel()


def test_a_query_has_the_same_bits_in_prefill_and_decoding(device):
    q, k, v = operands(device, (2, 1), 3, 530, 16)
    with torch_fp8.batch_invariant():
        together = attention(q, k, v, causal=True, out_dtype=FP32)
        alone = attention(q[:, :, 1:2], k[:, :, :-1], v[:, :, :-1], causal=True, out_dtype=FP32)
    oracle.assert_same_bits(alone, together[:, :, 1:2])


def test_compiled(real_device):
    def step(q, k, v, table, ends, lengths, new, slots):
        append_to_cache(*new, k, v, slots)
        return paged_attention(q, k, v, table, ends, lengths, window=1, out_dtype=FP32)

    q, k, v, table, ends, lengths, *_ = paged(real_device, 8, [1], [8], (2, 2))
    new = normal((2, 1, 2, 32), E4M3, real_device).bfloat16()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    result = compiled(q, k.clone(), v.clone(), table, ends, lengths, new, 8 * table[0] + 7)
    assert torch.equal(result[:1], new[1].float())
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    dense = operands(real_device, (2, 1), 3, 5, 16)
    for options in ({}, {"out_dtype": FP32}):
        torch.library.opcheck(torch.ops.fp8.attention.default, dense, options, test_utils=checks)


def test_errors_name_the_cause():
    q, k, v = operands("cpu", (4, 2), 3, 8, 32)
    table, one = torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, dtype=torch.int32)
    new = torch.ones(1, 2, 32)
    for call, message in [
        (lambda: attention(q.float(), k, v), "q is float32"),
        (lambda: attention(q, k.bfloat16(), v), "both must be FP8"),
        (lambda: attention(q[:, :3], k, v), "a multiple of 2 heads, not 3"),
        (lambda: attention(q[..., :8], k[..., :8], v[..., :8]), "multiple of 16 up to 256"),
        (lambda: attention(q, k, v[:, :, :4]), "both must be"),
        (lambda: attention(q, k, v, None, torch.ones(2)), r"must broadcast to \[1, 2, 8, 1\]"),
        (lambda: attention(q, k, v, window=4), "the mask causal"),
        (lambda: attention(q, k, v, soft_cap=0.0), "must be positive"),
        (lambda: attention(q, k, v, sinks=torch.ones(2)), r"sinks is \[2\]"),
        (lambda: attention(q, k, v, key_lengths=one.float()), "int32 or int64"),
        (
            lambda: paged_attention(q[0], k.transpose(1, 2), v.transpose(1, 2), table, one, one),
            "transpose",
        ),
        (lambda: paged_attention(q[0], k, v, table, one.repeat(2), one), "no leading 0"),
        (lambda: attention(q, k, v, out=q), "out overlaps q"),
        (lambda: attention(q, k, v, out=q[0].clone()), r"must be \[1, 4, 3, 32\]"),
        (lambda: attention(q, k, v, out=q.to(E4M3)), "out is float8_e4m3fn"),
        (lambda: attention(q, k, v, out=q.clone(), out_dtype=FP32), "but out_dtype is float32"),
        (lambda: attention(q, k, v, out=q.clone().requires_grad_()), "out offers no gradients"),
        (lambda: append_to_cache(new, new, k, k, one), "overlaps"),
        (lambda: append_to_cache(new.mT, new.mT, k, v, one), r"must be \[tokens, 2, 32\]"),
        (
            lambda: attention(q.clone().requires_grad_(), k, v).sum().backward(),
            "offers no gradients",
        ),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
