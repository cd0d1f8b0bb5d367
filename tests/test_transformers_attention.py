"""The attention implementation and the FP8 cache, against eager attention on the same roundings."""

import copy
import functools

import pytest
import torch
import transformers
from models import assert_near, error_of
from processes import ROOT, output_of
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache, masking_utils

import torch_fp8
from torch_fp8.integrations.transformers_attention import Fp8Cache, fallback, forward, masks

WINDOW = 6
# The weights are large enough that each query attends to a few keys, and a wrong mask shows.
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.12,
    "bos_token_id": 0,
    "eos_token_id": None,
    "pad_token_id": 2,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
}
TOKENS = torch.randint(3, 64, (3, 20), generator=torch.Generator().manual_seed(0))
PADDING = {
    "none": [slice(0)] * 3,
    "left": [slice(0), slice(3), slice(9)],
    "right": [slice(0), slice(9, 14), slice(13, 14)],
    "both": [slice(2), slice(10, 14), slice(0)],
    "gaps": [slice(4, 7), slice(0), slice(1, 12, 2)],
}
# The query is rounded to bf16. That moves a few of the next layer's codes by a step of 2^-3.
ROUNDING = 2.0**-5
each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@functools.cache
def pair(family, **fields):
    """A model with our attention, and one with eager attention and the same weights."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | fields)
    models = [
        transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation=x)
        for x in ("torch_fp8", "eager")
    ]
    for name, parameter in models[0].named_parameters():
        if name.endswith("sinks"):
            parameter.data.copy_(torch.tensor([3.0, -1, 1, 2]))
    models[1].load_state_dict(models[0].state_dict())
    return [model.eval() for model in models]


class RoundingCache(DynamicCache):
    """Holds in a wide type what an FP8 cache stands for."""

    def __init__(self, model, scales=None):
        super().__init__(config=model.config)
        self.scales = scales

    def update(self, keys, values, layer, *_, **__):
        def rounded(x, name):
            # A GPU multiplies by the reciprocal of a number, but divides by a tensor.
            largest = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-30)
            scale = largest / torch.full_like(largest, 448)
            if self.scales:
                scale = self.scales[f"model.layers.{layer}.self_attn.{name}_scale"].float()
            return ((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale).to(x)

        return super().update(rounded(keys, "k"), rounded(values, "v"), layer)


def padding_mask(kind):
    mask = torch.ones_like(TOKENS)
    for row, padding in zip(mask, PADDING[kind], strict=True):
        row[padding] = 0
    return mask


def in_steps(model, cache, mask=None, ends=(14, 15, 16, 20)):
    """A prefill, two steps of decoding, and a second prefill."""
    steps = []
    for start, end in zip((0, *ends), ends, strict=False):
        tokens, seen = TOKENS[:, start:end], None if mask is None else mask[:, :end]
        steps.append(model(tokens, attention_mask=seen, cache=cache).logits)
    return torch.cat(steps, 1)


def forbid_fallback(monkeypatch):
    monkeypatch.setattr(forward, "attend_in_blocks", lambda *_: pytest.fail("it fell back"))
    monkeypatch.setattr(masks.LazyMask, "dense", lambda _: pytest.fail("a mask was written out"))


@each_family
@pytest.mark.parametrize("padding", PADDING)
def test_prefill_and_decoding_match_eager_attention(family, padding, monkeypatch):
    (ours, eager), mask = pair(family), padding_mask(padding)
    monkeypatch.setattr(fallback, "BLOCK_KEYS", 8)
    if padding in ("none", "left"):
        forbid_fallback(monkeypatch)
    result, expected = (
        in_steps(ours, Fp8Cache(ours), mask),
        in_steps(eager, RoundingCache(eager), mask),
    )
    assert result.isfinite().all()
    assert_near(result[mask.bool()], expected[mask.bool()], ROUNDING)


@pytest.mark.parametrize("ends", [(14,), (11, 14)])
def test_right_padding_runs_on_the_operator_and_matches_in_the_padding_too(ends, monkeypatch):
    (ours, eager), mask = pair("llama"), padding_mask("right")
    forbid_fallback(monkeypatch)
    expected = in_steps(eager, RoundingCache(eager), mask, ends)
    assert_near(in_steps(ours, Fp8Cache(ours), mask, ends), expected, ROUNDING)


@pytest.mark.parametrize(("family", "option"), [("gemma2", "softcap"), ("gpt_oss", "s_aux")])
def test_these_models_would_show_a_lost_option(family, option, monkeypatch):
    def without(*arguments, **options):
        return forward.attention_forward(*arguments, **options | {option: None})

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "torch_fp8", without)
    ours, eager = pair(family)
    lost, expected = in_steps(ours, Fp8Cache(ours)), in_steps(eager, RoundingCache(eager))
    assert error_of(lost, expected) > 4 * ROUNDING


@each_family
def test_wide_keys_are_rounded_as_the_cache_rounds_them(family):
    ours, _ = pair(family)
    expected = ours(TOKENS, cache=Fp8Cache(ours)).logits
    assert torch.equal(ours(TOKENS, use_cache=False).logits, expected)
    assert torch.equal(ours(TOKENS).logits, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_models(real_device, dtype):
    ours, eager = (
        copy.deepcopy(x).to(real_device, dtype) for x in pair("mistral", num_hidden_layers=1)
    )
    tokens, mask = TOKENS.to(real_device), padding_mask("left").to(real_device)
    result, expected = (
        model(tokens, attention_mask=mask, cache=cache).logits[mask.bool()]
        for model, cache in ((ours, Fp8Cache(ours)), (eager, RoundingCache(eager)))
    )
    assert result.dtype == dtype
    assert_near(result.float(), expected.float(), ROUNDING)


@each_family
@pytest.mark.parametrize("search", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_generate_scores_its_tokens_as_a_single_pass_does(family, search):
    """Near ties may change the tokens, so their probabilities are compared."""
    (ours, eager), count = pair(family), 8
    prompt, mask = TOKENS[:, :12], padding_mask("left")[:, :12]
    if "prompt_lookup_num_tokens" in search:  # Every token has a guess, and wrong ones are cropped.
        prompt, mask = torch.arange(64)[None], torch.ones(1, 64, dtype=torch.long)
    out = ours.generate(
        prompt,
        attention_mask=mask,
        cache=Fp8Cache(ours),
        max_new_tokens=count,
        return_dict_in_generate=True,
        output_scores=True,
        **search,
    )
    beams = out.get("beam_indices")
    scores = ours.compute_transition_scores(out.sequences, out.scores, beams, beams is None)
    mask = torch.nn.functional.pad(mask, (0, count), value=1)
    logits = eager(
        out.sequences,
        attention_mask=mask,
        position_ids=(mask.cumsum(1) - 1).clamp(min=0),
        cache=RoundingCache(eager),
    ).logits[:, -count - 1 : -1]
    expected = logits.log_softmax(-1).gather(2, out.sequences[:, -count:, None])[..., 0]
    assert ((scores - expected).abs() <= ROUNDING * logits.abs().amax(-1)).all()


@each_family
def test_cropping_selecting_and_resetting_keep_codes_with_their_scales(family):
    def run(model, cache):
        model(TOKENS[:, 5:9], cache=cache)
        cache.reset()
        cache.activate_past_recording()
        model(TOKENS[:, :14], cache=cache)
        cache.crop(-3)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([5, 0, 2]))
        cache = copy.deepcopy(cache)
        cache.reorder_cache(torch.tensor([1, 0, 0]))
        assert cache.get_seq_length() == 11
        return model(TOKENS[:, 14:], cache=cache).logits

    ours, eager = pair(family)
    assert_near(run(ours, Fp8Cache(ours)), run(eager, RoundingCache(eager)), ROUNDING)


class LargestWide(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        out = operator(*arguments, **keywords or {})
        if isinstance(out, torch.Tensor) and out.itemsize > 1:
            self.elements = max(self.elements, out.numel())
        return out


@pytest.mark.parametrize("has_gap", [False, True])
def test_a_step_never_widens_the_cache(has_gap):
    (ours, _), keys = pair("llama"), 4 * fallback.BLOCK_KEYS
    cache, mask = Fp8Cache(ours), torch.ones(1, keys + 1)
    for layer in range(2):
        cache.update(*torch.randn(2, 1, 2, keys, 32), layer)
    assert [x.keys.nbytes + x.values.nbytes for x in cache.layers] == [2 * 2 * keys * (32 + 4)] * 2
    mask[0, 5] = not has_gap
    with LargestWide() as largest:
        ours(TOKENS[:1, :1], attention_mask=mask, cache=cache)
    assert 0 < largest.elements <= 2 * keys * 32 // 4


@pytest.mark.parametrize("name", ["llmcompressor_llama_cache", "quark_llama_cache"])
def test_a_checkpoints_scales_are_used(name):
    folder = ROOT / "tests/data/exports" / name
    model = torch_fp8.load(folder, "cpu", attn_implementation="torch_fp8")
    config, scales = model.config, model._cache_scales.scales
    states = torch.randn(1, config.num_key_value_heads, 3, config.head_dim)
    for kind, stored in zip("kv", Fp8Cache(model).update(states, states, 0), strict=True):
        scale = scales[f"model.layers.0.self_attn.{kind}_scale"].float()
        assert stored.scale.item() == scale.item()
        expected = (states / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        assert torch.equal(stored.codes.float(), expected.float())
    keys, _ = Fp8Cache(model, checkpoint_scales=False).update(states, states, 0)
    assert keys.scale.shape == (*states.shape[:3], 1)
    out = model.generate(TOKENS[:, :4] % 16, cache=Fp8Cache(model), max_new_tokens=2)
    assert out.shape == (3, 6)


def with_scales(model, **changes):
    """They differ by layer, kind and head, and the smaller ones saturate."""
    scales = {
        f"model.layers.{layer}.self_attn.{kind}_scale": torch.tensor([a, b]).view(2, 1, 1) / 448
        for layer, kind, a, b in [(0, "k", 1, 9), (0, "v", 7, 0.5), (1, "k", 5, 2), (1, "v", 1, 3)]
    }
    model = copy.deepcopy(model)
    scheme = {"type": "float", "num_bits": 8, "dynamic": False} | changes
    model._cache_scales = torch_fp8.checkpoints.extras.CacheScales(scheme, scales)
    return model, scales


@pytest.mark.parametrize("padding", ["left", "gaps"])
def test_static_scales_for_each_layer_and_head(padding):
    (ours, eager), mask = pair("mistral"), padding_mask(padding)
    ours, scales = with_scales(ours)
    result = in_steps(ours, cache := Fp8Cache(ours), mask)[mask.bool()]
    assert_near(result, in_steps(eager, RoundingCache(eager, scales), mask)[mask.bool()], ROUNDING)
    assert cache.layers[0].values.nbytes == 0


def test_scales_that_do_not_fit():
    ours, _ = pair("llama")
    for_int8, _ = with_scales(ours, type="int")
    assert torch.equal(in_steps(for_int8, Fp8Cache(for_int8)), in_steps(ours, Fp8Cache(ours)))
    name = "model.layers.0.self_attn.k_scale"
    for change, words in [
        (lambda x: x[name].zero_(), "positive"),
        (lambda x: x.pop(name), "only one"),
        (lambda x: x.update({name: torch.ones(3)}), "3 elements"),
        (lambda x: x.update({"other.k_scale": torch.ones(1)}), "no attention layer"),
    ]:
        model, scales = with_scales(ours)
        change(scales)
        with pytest.raises(ValueError, match=words):
            in_steps(model, Fp8Cache(model))


@each_family
def test_gradients_are_those_of_eager_attention(family, monkeypatch):
    monkeypatch.setattr(fallback, "BLOCK_KEYS", 8)
    mask = padding_mask("left")
    with torch.enable_grad():
        ours, eager = (
            torch.autograd.grad(
                model(TOKENS, attention_mask=mask).logits[mask.bool()].square().mean(),
                list(model.parameters()),
            )
            for model in pair(family)
        )
    assert max(map(error_of, ours, eager)) < 1e-4


@each_family
def test_arbitrary_masks_packed_sequences_and_static_caches(family):
    (ours, eager), seen = pair(family), (torch.rand(3, 1, 20, 20) < 0.5) | torch.eye(20).bool()
    added = torch.zeros(seen.shape).where(seen, -torch.inf)
    expected = eager(TOKENS, attention_mask=added, cache=RoundingCache(eager)).logits
    for mask in (seen, added):
        result = ours(TOKENS, attention_mask=mask, cache=Fp8Cache(ours)).logits
        assert_near(result, expected, ROUNDING)
    if family != "gpt_oss":  # Its masks take no account of positions.
        packed = {"position_ids": torch.arange(20)[None] % 7, "use_cache": False}
        assert_near(ours(TOKENS, **packed).logits, eager(TOKENS, **packed).logits, 1e-4)
    result, expected = (
        in_steps(model, transformers.StaticCache(model.config, 24))[:, -1]
        for model in pair("llama")
    )
    assert_near(result, expected, 1e-4)


def test_a_compiled_model():
    (ours, eager), mask = pair("mistral", num_hidden_layers=1), padding_mask("left")
    result = in_steps(torch.compile(ours, backend="eager"), Fp8Cache(ours), mask, (14, 15))
    expected = in_steps(eager, RoundingCache(eager), mask, (14, 15))
    assert_near(result[mask[:, :15].bool()], expected[mask[:, :15].bool()], ROUNDING)


def test_other_head_sizes():
    ours, eager = pair("llama", head_dim=24)
    assert_near(in_steps(ours, Fp8Cache(ours)), in_steps(eager, RoundingCache(eager)), ROUNDING)


def test_a_model_that_applies_the_mask_itself_gets_eager_attentions():
    config = {"vocab_size": 64, "hidden_size": 64, "n_layer": 1, "n_head": 2}
    ours = transformers.BloomModel._from_config(
        transformers.BloomConfig(**config), attn_implementation="torch_fp8"
    ).eval()
    result = ours(TOKENS, attention_mask=padding_mask("left"))[0]
    ours.config._attn_implementation = "eager"
    assert torch.equal(result, ours(TOKENS, attention_mask=padding_mask("left"))[0])


def attend(*arguments, **options):
    return forward.attention_forward(torch.nn.Module(), *arguments, **options)[0].transpose(1, 2)


def test_a_mask_that_was_edited_or_has_another_rule_is_obeyed():
    q, k, v = torch.randn(3, 1, 2, 9, 16)
    edited = masks.make_mask(1, 9, 9)
    edited[..., 1:, 0] = -torch.inf
    chunked = masking_utils.chunked_causal_mask_function(4, torch.zeros(1, dtype=torch.long))
    i, j = torch.arange(9)[:, None], torch.arange(9)
    for mask, seen in [
        (edited, (j <= i) & ((j > 0) | (i == 0))),
        (masks.make_mask(1, 9, 9, 0, 0, chunked, local_size=4), (j <= i) & (i // 4 == j // 4)),
    ]:
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen)
        assert_near(attend(q, k, v, mask), expected, 1e-5)


@torch.inference_mode()
def test_a_mask_moves_to_another_device_without_being_computed():
    padding = padding_mask("left").bool()
    mask = masks.make_mask(3, 20, 20, attention_mask=padding)
    moved = mask.to("meta", non_blocking=True)
    assert mask.to("cpu") is mask and mask.is_untouched
    assert moved.is_untouched and moved.pattern.key_starts.is_meta and (moved + 1).is_meta
    expected = masking_utils.eager_mask(3, 20, 20, attention_mask=padding)
    assert torch.equal(mask.to(torch.float64), expected.double())


def test_an_encoders_padding_runs_on_the_operator(monkeypatch):
    forbid_fallback(monkeypatch)
    q, k, v = torch.randn(3, 3, 2, 14, 16).bfloat16().float()
    is_real = padding_mask("both")[:, :14].bool()
    mask = masks.make_mask(3, 14, 14, 0, 0, masking_utils.bidirectional_mask_function, is_real)
    rounded = (codes.float() * scale for codes, scale in map(torch_fp8.quantize, (k, v)))
    expected = torch.nn.functional.scaled_dot_product_attention(q, *rounded, is_real[:, None, None])
    assert_near(attend(q, k, v, mask), expected, 1e-4)


def test_position_biases_sinks_for_each_query_and_dropout():
    q, k, v = torch.randn(3, 1, 2, 9, 16)
    bias, sinks = torch.randn(1, 2, 9, 9), torch.randn(1, 2, 9, 1)
    scores = (q @ k.mT + bias).where(torch.ones(9, 9).tril().bool(), -torch.inf)
    result = attend(q, k, v, None, scaling=1.0, position_bias=bias, sinks=sinks, is_causal=True)
    assert_near(result, torch.cat([scores, sinks], -1).softmax(-1)[..., :9] @ v, 1e-5)

    one_hot = torch.eye(9, 16).expand(1, 2, 9, 16)
    weights = attend(q, k, one_hot, None, dropout=0.5)[..., :9]
    assert 0.3 < (weights == 0).float().mean() < 0.7
    torch.testing.assert_close(weights, 2 * (q @ k.mT / 4).softmax(-1) * (weights != 0))


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("kv_heads", [2, 4])
def test_another_implementation_never_gets_the_codes(implementation, kv_heads):
    model = copy.deepcopy(pair("llama", num_key_value_heads=kv_heads)[0])
    cache = Fp8Cache(model)
    model.set_attn_implementation(implementation)
    with pytest.raises(ValueError, match="set_attn_implementation"):
        Fp8Cache(model)
    with pytest.raises((AttributeError, RuntimeError, TypeError), match="Fp8Cache can only go"):
        model(TOKENS, cache=cache)


def test_clear_errors():
    ours, _ = pair("llama")
    with torch.enable_grad(), pytest.raises(RuntimeError, match="no_grad"):
        ours(TOKENS, cache=Fp8Cache(ours))
    with pytest.raises(ValueError, match="output_attentions"):
        ours(TOKENS, output_attentions=True)
    q = torch.randn(1, 2, 4, 16)
    for arguments, options, words in [
        ((q, q, q, torch.ones(1, 4)), {}, "boolean or additive"),
        ((q, q, q, None), {"cu_seq_lens_q": torch.tensor([0, 2, 4])}, "cu_seq_lens_q"),
        ((q, q, q, masks.make_mask(1, 4, 4)), {"block_indices": q}, "block_indices"),
        ((q[:, :, :2], q, q, None), {"is_causal": True}, "need a mask"),
        ((q, q.byte(), q, None), {}, "not an Fp8Cache"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            attend(*arguments, **options)


def test_importing_transformers_registers_it():
    program = (
        "import torch_fp8, transformers.masking_utils as m, transformers.modeling_utils as u;"
        "print('torch_fp8' in u.ALL_ATTENTION_FUNCTIONS, 'torch_fp8' in m.AttentionMaskInterface())"
    )
    assert output_of("-c", program).split() == ["True", "True"]
