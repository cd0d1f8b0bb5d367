"""Draws every argument of moe and attention. A call gives the float64 answer or a clear error."""

import oracle
import pytest
import test_attention
import test_moe
import torch
from drawing import drawn, widened
from oracle import BF16, E2M1, FP8, FP16, FP32, INT4, WIDE
from samples import FOUR_BIT, four_bit, integers, scale_for

from torch_fp8 import append_to_cache, attention, attention_reference, moe, paged_attention

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def expert_layer(draw):
    """The first product is exact, so the hidden rows are quantised as the oracle's are."""
    tokens, top_k, experts = draw.size(24), draw.choice([0, *[1, 2, 5] * 4]), draw.choice([1, 3, 7])
    hidden, width, is_gated = draw.size(270) or 1, draw.size(270) or 1, draw.chance(0.8)
    cover, cpu = draw.choice([None, *test_moe.INPUTS]), torch.device("cpu")
    sizes = tokens, top_k, experts, hidden, width
    x = test_moe.layer(draw.device, *sizes, cover, draw.choice(WIDE), draw.choice(FP8), is_gated)
    for name in ("up", "down"):
        shape = x[f"w_{name}"].shape
        x[f"bias_{name}"] = draw.maybe(integers(shape[:2], draw.choice(WIDE), cpu))
        if draw.chance(0.15):
            x[f"input_scale_{name}"] = torch.tensor(draw.choice([0.5, 4.0]))
        if shape[-1] % 16 == 0 and draw.chance(0.4):
            kind = draw.choice(list(FOUR_BIT))
            x[f"w_{name}"], x[f"scale_{name}"], _ = four_bit(shape, kind, BF16, cpu)
            x[f"global_scale_{name}"] = scale_for(shape, draw.choice([None, "tensor", "row"]), cpu)
    if is_gated:
        x["limit"], x["up_offset"] = draw.maybe(7.0), draw.choice([0.0, 1.0])
        x["interleaved"] = draw.chance(0.3)
    x |= {
        "activation": draw.choice(["none", "relu"]),
        "weights_first": draw.chance(0.2),
        "out_dtype": draw.choice([None, FP32, FP32, BF16]) if x["x"].dtype != FP16 else FP32,
    }
    if x["x"].dtype == FP16 and is_gated:  # The hidden rows must stay in fp16's range.
        x |= {"limit": 100.0, "activation": "relu"}
    x = {name: draw.placed(v, False) if torch.is_tensor(v) else v for name, v in x.items()}
    x["expert_ids"] = draw.indices(torch.randint(-1, experts + 3, (tokens, top_k)))
    x["expert_map"] = draw.maybe(draw.indices(torch.randint(-1, experts, (experts + 2,))))
    return x


@drawn
def test_any_call_of_moe(draw):
    if called := draw.call(moe, expert_layer(draw)):
        x, result = called
        assert (result.shape, result.dtype) == (x["x"].shape, x["out_dtype"] or x["x"].dtype)
        if not x["expert_ids"].numel():
            assert not result.any()
            return
        for name in ("up", "down"):
            if (weight := x[f"w_{name}"]).dtype in (E2M1, INT4):
                wide = widened(weight, x[f"scale_{name}"], BF16)
                x[f"w_{name}"] = wide.reshape(*weight.shape[:2], -1)
                x[f"scale_{name}"] = x[f"global_scale_{name}"]
                x[f"{name}_had_four_bits"] = True
        oracle.assert_within(result, *test_moe.bounded(x, result.dtype, draw.device))


def row_scale(draw, shape, exponent=0):
    sizes = (*draw.broadcasting_to(shape[:-1]), 1)
    dtype = draw.choice([FP32, BF16] if exponent else WIDE)
    return draw.placed(((torch.rand(sizes) + 0.5) * 2.0**exponent).to(dtype))


def head_sizes(draw):
    kv_heads = draw.choice([1, 1, 2, 3])
    return kv_heads * draw.choice([1, 1, 2, 5]), kv_heads, 16 * draw.random.randint(1, 16)


def attention_arguments(draw, of_q, of_k, names):
    exponent, causal = draw.choice([0, 0, 0, 40, -60]), draw.chance(0.6)
    x = {
        "q": draw.tensor(of_q, draw.choice([*FP8, *[FP16, BF16] * 3])),
        **{name: draw.tensor(of_k, draw.choice(FP8)) for name in names},
        "scale_q": row_scale(draw, of_q, exponent),
        "scale_k": row_scale(draw, of_k, -exponent),
        "scale_v": draw.maybe(row_scale(draw, of_k)),
        "causal": causal,
        "softmax_scale": draw.choice([None, None, 0.02, -0.1]),
        "window": draw.maybe(draw.size(50) or 1) if causal else None,
        "soft_cap": draw.choice([None, None, 1.5, 50.0]),
        "sinks": draw.maybe(draw.wide(of_q[1:2])),
        "out_dtype": draw.choice([None, FP32, FP32, *WIDE]),
    }
    return x | {name: None for name in ("scale_q", "scale_k") if not exponent and draw.chance(0.5)}


def perhaps_with_out(draw, x):
    if draw.chance(0.5):
        return x
    return x | {"out": draw.out(x["q"].shape, x["out_dtype"] or draw.choice(WIDE), x)}


def attended(x, names):
    """The dequantised q, k and v, and the options of the softmax."""
    scales = [x[f"scale_{name}"] for name in "qkv"]
    wide = [
        test_attention.dequantized(x[name], scale).reshape(x[name].shape)
        for name, scale in zip(("q", *names), scales, strict=True)
    ]
    options = ("causal", "softmax_scale", "window", "soft_cap", "sinks")
    return *wide, {name: x[name] for name in options if x[name] is not None}


@drawn
def test_any_call_of_attention(draw):
    (heads, kv_heads, size), batch, keys = head_sizes(draw), draw.choice(range(4)), draw.size(300)
    of_q, of_k = (batch, heads, draw.size(20), size), (batch, kv_heads, keys, size)
    x = attention_arguments(draw, of_q, of_k, "kv")
    for name in ("key_starts", "key_lengths"):
        x[name] = draw.maybe(draw.indices(torch.randint(-2, keys + 9, (batch,))))
    if called := draw.call(attention, perhaps_with_out(draw, x)):
        x, result = called
        q, k, v, options = attended(x, "kv")
        expected = torch.zeros(2, *q.shape, dtype=torch.float64)
        for i in range(len(q)):
            start, end = (
                absent if x[name] is None else min(max(int(x[name][i]), 0), k.shape[2])
                for name, absent in (("key_starts", 0), ("key_lengths", k.shape[2]))
            )
            own = q[i], k[i, :, :end], v[i, :, :end]
            expected[:, i] = test_attention.one_sequence(*own, range(start, end), **options)
        test_attention.assert_right(result, expected)


def test_the_reference_too_takes_a_scale_with_more_leading_ones():
    q, k, v = test_attention.operands(torch.device("cpu"), (2, 1), 3, 5, 16)
    scale = torch.full((1,) * 5, 2.0)
    expected = test_attention.one_sequence(*(2 * oracle.exact(x[0]) for x in (q, k, v)), range(5))
    for function in (attention, attention_reference.attention):
        result = function(q, k, v, scale, scale, scale, out_dtype=FP32)
        test_attention.assert_right(result, expected[:, None])


@drawn
def test_any_call_of_paged_attention(draw):
    (heads, kv_heads, size), page_size = head_sizes(draw), draw.choice([8, 16, 24, 64])
    pages, sequences, width = draw.size(9) or 1, draw.choice(range(5)), draw.choice(range(7))
    tokens, names = draw.size(20), ("k_cache", "v_cache")
    x = attention_arguments(draw, (tokens, heads, size), (pages, kv_heads, page_size, size), names)
    x |= {
        "block_table": draw.indices(torch.randint(-1, pages + 1, (sequences, width))),
        "query_offsets": draw.offsets(sequences, tokens),
        "key_lengths": draw.indices(torch.randint(-2, width * page_size + 9, (sequences,))),
    }
    if called := draw.call(paged_attention, perhaps_with_out(draw, x)):
        x, result = called
        *wide, options = attended(x, names)
        table = (x[name] for name in ("block_table", "query_offsets", "key_lengths"))
        test_attention.assert_right(result, test_attention.expected_paged(*wide, *table, **options))


@drawn
def test_any_call_of_append_to_cache(draw):
    (_, heads, size), page_size, pages = head_sizes(draw), draw.choice([8, 24]), draw.size(5)
    slots = (torch.randperm(pages * page_size + 6) - 3)[: draw.size(30)]
    x, of_cache = {"slots": draw.indices(slots)}, (pages, heads, page_size, size)
    for name in "kv":
        dtype = draw.choice(WIDE)
        x[name] = draw.tensor((len(slots), heads, size), dtype, draw.magnitude(dtype))
        x[f"{name}_cache"] = draw.placed(integers(of_cache, draw.choice(FP8), "cpu"), False)
        is_static = draw.chance(0.5)
        x[f"scale_{name}"] = draw.maybe(row_scale(draw, of_cache)) if is_static else None
        found = draw.placed(torch.rand(*of_cache[:3], 1), False)
        x[f"{name}_cache_scale"] = None if is_static else found
    written = ("k_cache", "k_cache_scale", "v_cache", "v_cache_scale")
    if called := draw.call(append_to_cache, x, written):
        x, results = called
        for name, (cache, scale) in zip("kv", (results[:2], results[2:]), strict=True):
            check_appended(x, name, cache, scale)


def check_appended(x, name, cache, scale):
    """Each slot in range has its row, and nothing else has changed."""
    codes, static = oracle.bits(x[f"{name}_cache"]), x[f"scale_{name}"]
    scales = torch.ones(()) if static is None else static.float().cpu()
    scales = scales.expand(*codes.shape[:3], 1) if scale is None else x[f"{name}_cache_scale"].cpu()
    for rows, slot in zip(x[name].float().cpu(), x["slots"].tolist(), strict=True):
        page, row = divmod(slot, codes.shape[2])
        if 0 <= page < len(codes):
            if scale is not None:
                largest = torch.tensor(torch.finfo(cache.dtype).max)
                scales[page, :, row] = (rows.abs().amax(1, True) / largest).clamp(min=2.0**-126)
            divided = (rows / scales[page, :, row]).numpy()
            codes[page, :, row] = oracle.bits(oracle.rounded(divided, cache.dtype))
    oracle.assert_same_bits(cache, codes.view(cache.dtype))
    if scale is not None:
        oracle.assert_same_bits(scale, scales)
