"""vLLM's own selection, attention layers, caches and metadata, on the plugin."""

import itertools
import pickle
import sys

import oracle
import pytest
import torch
from oracle import BF16, E5M2, E5M2Z, FP16, exact
from serving import card
from serving.vllm_host import CONFIG, FORMATS, lines_of, worker
from test_attention import assert_right, one_sequence

import torch_fp8
from torch_fp8.integrations.vllm import HOST

# isort: split
from vllm import forward_context
from vllm.config import AttentionConfig, CacheConfig
from vllm.model_executor.layers import attention as layers
from vllm.utils import torch_utils
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.attention import backend as base
from vllm.v1.attention import selector

pytest_plugins = ["serving.vllm_log"]

HEADS, KV_HEADS, SIZE, SCALE, PAGES, PAGE = 4, 2, 64, 0.2, 16, 16
IS_FNUZ = card.TARGET == "gfx942"
TABLE = torch.tensor([[9, 3, 12, 6], [1, 14, 0, 0], [5, 11, 2, 0], [0, 0, 0, 0]], dtype=torch.int32)
# The keys that each sequence has after each step. The second step has a further chunk of a prompt,
# a whole prompt and a decode, and the third only decodes. The last sequence is padding.
STEPS = [(0, 0, 0, 0), (21, 0, 32, 0), (50, 19, 33, 0), (51, 20, 34, 0)]
TOKENS = 56


@pytest.fixture(autouse=True)
def _a_new_model(monkeypatch):
    monkeypatch.setattr(CONFIG.model_config, "rswa_window", None, raising=False)
    monkeypatch.setattr(CONFIG.model_config, "is_mm_prefix_lm", False, raising=False)
    monkeypatch.setattr(CONFIG.compilation_config, "static_forward_context", {})
    monkeypatch.setattr(CONFIG.cache_config, "block_size", PAGE)
    # This back end, for 4-bit caches, does not import without Triton.
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.ultraquant_attn", None)


def make(kind=layers.Attention, cache="fp8", head_size=SIZE, **options):
    """Calls are direct, because vLLM registers the operators around them only for a GPU."""
    prefix = f"layers.{len(CONFIG.compilation_config.static_forward_context)}.attn"
    options |= {"num_kv_heads": KV_HEADS, "cache_config": CacheConfig(cache_dtype=cache)}
    layer = kind(HEADS, head_size, SCALE, prefix=prefix, **options)
    layer.use_direct_call = True
    return layer


def is_ours(layer):
    return type(layer.impl).__name__ == "TorchFp8AttentionImpl"


def name_ours(monkeypatch):
    monkeypatch.setattr(CONFIG, "attention_config", AttentionConfig(backend="torch_fp8"))


def with_cache_scales(strategy):
    scheme = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy}
    form = FORMATS["ct_row"]
    return form._replace(config=form.config | {"kv_cache_scheme": scheme}).quant_config()


def load_scales(layer, k, v):
    """Returns them as they apply to the cache, because vLLM doubles them for FNUZ."""
    scales = [torch.tensor(each, dtype=torch.float32) for each in (k, v)]
    layer.k_scale.copy_(scales[0].squeeze())
    layer.v_scale.copy_(scales[1].squeeze())
    layer.quant_method.process_weights_after_loading(layer)
    layer.process_weights_after_loading()
    return [(1 + IS_FNUZ) * each.view(-1, 1) for each in scales]


class Server:
    """Gives a layer a cache full of NaN, and keeps its buffers between steps, as vLLM does."""

    def __init__(self, layer, layout="LBNHC", device="cpu"):
        spec, layout = layer.get_kv_cache_config(CONFIG).spec, caches.KVCacheLayout[layout]
        assert spec.block_size == PAGE
        strides = caches.compute_layout_strides(spec, PAGES, 2, layout)
        self.nan = 0x80 if IS_FNUZ else 0x7F
        self.bytes = torch.full((2 * PAGES * spec.page_size_bytes,), self.nan, dtype=torch.uint8)
        tensor = caches.KVCacheTensor(len(self.bytes), ["another", "this"], *strides[:2])
        views = caches.create_kv_cache_views(self.bytes.to(device), spec, PAGES, layout, tensor)
        layer.bind_kv_cache(views[1])
        self.builder = layer.attn_backend.get_builder_cls()(
            spec, [layer.layer_name], CONFIG, device
        )
        offsets, lengths = (torch.zeros(n, dtype=torch.int32, device=device) for n in (5, 4))
        slots, table = torch.full((TOKENS,), -1, device=device), TABLE.to(device)
        self.batch = base.CommonAttentionMetadata(
            offsets, offsets, lengths, len(TABLE), TOKENS, TOKENS, 4 * PAGE, table, slots
        )

    def schedule(self, before, after):
        """Returns the sequence and the position of each token."""
        tokens = [(i, j) for i in range(len(TABLE)) for j in range(before[i], after[i])]
        sequences, positions = torch.tensor(tokens).T
        self.batch.query_start_loc[1:] = (torch.tensor(after) - torch.tensor(before)).cumsum(0)
        self.batch.seq_lens[:] = torch.tensor(after)
        slots = TABLE[sequences, positions // PAGE] * PAGE + positions % PAGE
        self.batch.slot_mapping.fill_(-1)[: len(tokens)] = slots
        return sequences, positions

    def run(self, layer, metadata, q, k, v, tokens=TOKENS):
        slots = {layer.layer_name: self.batch.slot_mapping[:tokens]} if metadata else {}
        with forward_context.set_forward_context(metadata, CONFIG, slot_mapping=slots):
            return layer(q, k, v, output_dtype=BF16 if q.itemsize == 1 else None)


def stored(x, scale, dtype):
    largest = torch.finfo(dtype).max
    codes = oracle.rounded((x.float() / scale).clamp(-largest, largest).numpy(), dtype)
    return exact(codes) * scale


def serve(layer, scales=(1.0, 1.0), layout="LBNHC", reader=None, graph=False, chunk=64, **options):
    """Checks each step's results against float64. `reader` shares the layer's cache."""
    server = Server(layer, layout)
    dtype = (E5M2Z if IS_FNUZ else E5M2) if "e5m2" in layer.kv_cache_dtype else card.NATIVE
    heads, size = (HEADS, KV_HEADS, KV_HEADS), layer.head_size
    qkv = torch.randn(len(TABLE), 4 * PAGE, sum(heads), size).to(layer.dtype)
    q, k, v = qkv.split(heads, 2)
    wide = exact(q), stored(k, scales[0], dtype), stored(v, scales[1], dtype)
    captured = server.builder.build_for_cudagraph_capture(server.batch) if graph else None
    for before, after in itertools.pairwise(STEPS):
        places = server.schedule(before, after)
        count, metadata = len(places[0]), captured or server.builder.build(0, server.batch)
        padded = torch.full((TOKENS, sum(heads), size), torch.nan, dtype=layer.dtype)
        padded[:count] = qkv[places]
        inputs = [each.flatten(1) for each in padded.split(heads, 1)]
        y = server.run(layer, metadata, *inputs, TOKENS if graph else count)
        if reader:
            reader.bind_kv_cache(layer.kv_cache)
            y = server.run(reader, metadata, inputs[0], -inputs[1], -inputs[2])
        expected = torch.zeros(2, TOKENS, HEADS, size, dtype=torch.float64)
        for token, (i, j) in enumerate(zip(*map(torch.Tensor.tolist, places), strict=True)):
            queries, keys, values = (each[i, : j + 1].transpose(0, 1) for each in wide)
            seen = range(j // chunk * chunk, j + 1)
            one = one_sequence(queries[:, -1:], keys, values, seen, True, SCALE, **options)
            expected[:, token] = one[:, :, 0]
        assert_right(y, expected.flatten(2))
    assert (server.bytes != server.nan).sum() == sum(STEPS[-1]) * 2 * KV_HEADS * size


@pytest.mark.parametrize(
    ("cache", "layout", "dtype", "size", "graph"),
    [
        ("fp8", "LBNHC", BF16, 64, False),
        ("fp8", "BLHNC", FP16, 80, True),
        ("fp8_e4m3", "LHBNC", BF16, 128, True),
        ("fp8_e5m2", "LBHNC", BF16, 256, False),
    ],
)
def test_prefill_and_decode(cache, layout, dtype, size, graph, log):
    with worker():
        torch.set_default_dtype(dtype)
        layer, _ = (make(cache=cache, head_size=size, logits_soft_cap=0) for _ in range(2))
        serve(layer, layout=layout, graph=graph)
    name = ("e5m2fnuz" if IS_FNUZ else "e5m2") if "e5m2" in cache else "e4m3fn" + "uz" * IS_FNUZ
    assert lines_of(log) == [f"torch_fp8 runs the attention with an {name} KV cache"]


def test_a_window_a_soft_cap_and_sinks_that_are_loaded_later():
    sinks = torch.nn.Parameter(torch.zeros(HEADS, dtype=BF16), requires_grad=False)
    with worker():
        layer = make(per_layer_sliding_window=20, logits_soft_cap=2.0, sinks=sinks)
        sinks.copy_(torch.tensor([3.0, -1.0, 0.5, 2.0]))
        serve(layer, window=20, soft_cap=2.0, sinks=sinks)


@pytest.mark.parametrize("form", ["fp8", "compressed-tensors"])
def test_a_checkpoints_scales_also_serve_a_layer_that_shares_the_cache(form):
    """vLLM may load them into bf16. The values' scale is so small that some saturate."""
    config = FORMATS["fp8_static"].quant_config() if form == "fp8" else with_cache_scales("tensor")
    with worker():
        layer = make(quant_config=config)
        reader = make(kv_sharing_target_layer_name=layer.layer_name)
        serve(layer, load_scales(layer, [0.3125], [5 / 1024]), reader=reader)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_by_default_it_takes_scales_for_each_head_which_vllm_refuses(is_chunked, monkeypatch):
    monkeypatch.setattr(torch_utils, "PIN_MEMORY", False)
    options = {"quant_config": with_cache_scales("attn_head")}
    with worker("auto"):
        if is_chunked:
            options |= {"kind": layers.ChunkedLocalAttention, "attention_chunk_size": 32}
        layer = make(**options)
        scales = load_scales(layer, [0.3, 0.02], [0.005, 0.7])
        serve(layer, scales, chunk=32 if is_chunked else 64)


@pytest.mark.parametrize("scales", [[0.5], [0.5, 4.0]])
def test_queries_that_the_model_has_quantised(scales):
    codes, scale = torch.randn(TOKENS, KV_HEADS, 2 * SIZE).to(card.NATIVE), torch.tensor(scales)
    q = (codes.float() * scale.view(-1, 1)).to(BF16)
    with worker():
        server = Server(layer := make(query_pre_quantized=True))
        layer._q_scale, (k, v) = scale, torch.randn(2, TOKENS, KV_HEADS * SIZE)
        server.schedule(*STEPS[:2])
        metadata = server.builder.build(0, server.batch)
        oracle.assert_same_bits(*(server.run(layer, metadata, x, k, v) for x in (codes, q)))


def test_it_never_reads_a_value_on_the_host():
    """A meta tensor has none to read."""
    with worker():
        layer = make(per_layer_sliding_window=20).to("meta")
        server = Server(layer, device="meta")
        q, k, v = (torch.empty(TOKENS, n * SIZE, device="meta") for n in (HEADS, *[KV_HEADS] * 2))
        assert server.run(layer, server.builder.build(0, server.batch), q, k, v).shape == q.shape


def test_the_run_that_measures_memory_has_no_cache():
    with worker(), forward_context.set_forward_context(None, CONFIG, slot_mapping={}):
        q, k, v = (torch.randn(3, heads * SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS))
        assert make()(q, k, v).equal(torch.zeros_like(q))


def test_what_each_mode_takes(log, monkeypatch):
    with worker("auto"):
        assert not is_ours(make()) and not is_ours(make(cache="fp8_e5m2")) and not lines_of(log)
        assert is_ours(make(head_size=16))
    with worker():
        assert is_ours(make()) and not is_ours(make(cache="auto"))
        monkeypatch.setattr(CONFIG, "attention_config", AttentionConfig(backend="triton_attn"))
        assert not is_ours(make())
    assert len(lines_of(log)) == 1


def test_a_user_names_it(monkeypatch):
    name_ours(monkeypatch)
    with worker("auto"):
        serve(make())
        with pytest.raises(ValueError, match="kv_cache_dtype not supported"):
            make(cache="auto")


def test_its_name_loads_the_plugin_as_a_spawned_process_unpickles_it(monkeypatch):
    config, entries = AttentionConfig(backend="torch_fp8"), []
    monkeypatch.setattr(HOST, "enter", entries.append)
    assert pickle.loads(pickle.dumps(config)).backend is config.backend and len(entries) == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"alibi_slopes": [0.5] * HEADS}, "the option alibi_slopes"),
        ({"head_size": 512}, "head_size not supported"),
        ({"head_size": 72}, "head_size not supported"),
        ({"head_size_v": 32}, "keys and values of different sizes"),
        ({"cache": "fp8_per_token_head"}, "kv_cache_dtype not supported"),
        ({"kind": layers.EncoderOnlyAttention}, "attention type encoder_only not supported"),
        ({"kind": layers.CrossAttention}, "attention type encoder_decoder not supported"),
        ({"kind": layers.PrefillPrefixLMAttention}, "layers other than Attention"),
        ({"kind": layers.StaticSinkAttention, "sink_len": 16}, "layers other than Attention"),
        ({"sinks": torch.zeros(HEADS), "chunk_lookback": 1}, "chunk_lookback|with lookback"),
    ],
)
def test_other_layers_stay_with_vllm_or_are_refused(options, reason, log, monkeypatch):
    with worker():
        assert not is_ours(make(**options))
        assert "leaves attention to vLLM" in log.text and reason.partition("|")[0] in log.text
        name_ours(monkeypatch)
        with pytest.raises((ValueError, AssertionError), match=reason):
            make(**options)


@pytest.mark.parametrize(
    ("part", "field", "value", "reason"),
    [
        ("model_config", "is_mm_prefix_lm", True, "partial multimodal token full attention"),
        ("model_config", "rswa_window", 8, "R-SWA"),
        ("attention_config", "use_non_causal", True, "non-causal attention"),
    ],
)
def test_other_masks_stay_with_vllm(part, field, value, reason, log, monkeypatch):
    monkeypatch.setattr(getattr(CONFIG, part), field, value)
    with worker():
        assert not is_ours(make())
    assert f"{reason} not supported" in log.text


def test_mla_stays_with_vllm(log):
    with worker():
        assert selector.get_attn_backend(576, BF16, "fp8", use_mla=True).is_mla()
    assert "MLA not supported" in log.text


@pytest.mark.parametrize(("phase", "reason"), [("decode", "DCP"), ("prefill", "PCP")])
def test_context_parallelism_is_refused(phase, reason, monkeypatch):
    monkeypatch.setattr(CONFIG.parallel_config, f"{phase}_context_parallel_size", 2)
    name_ours(monkeypatch)
    with worker(), pytest.raises(ValueError, match=f"{reason} not supported"):
        make()


def test_two_back_ends_never_share_a_cache():
    with worker():
        theirs, ours = make(alibi_slopes=[0.5] * HEADS), make()
        assert not is_ours(make(kv_sharing_target_layer_name=theirs.layer_name))
        with pytest.raises(ValueError, match="cannot read a cache that torch_fp8 writes"):
            make(kv_sharing_target_layer_name=ours.layer_name, alibi_slopes=[0.5] * HEADS)


def test_a_bidirectional_batch_and_a_quantised_output_are_refused():
    with worker():
        server = Server(layer := make())
    for causal in (False, torch.ones(len(TABLE), dtype=torch.bool)):
        with pytest.raises(ValueError, match="bidirectional"):
            server.builder.build(0, server.batch.replace(causal=causal))
    assert not layer.impl.fused_output_quant_supported(base.kFp8StaticTensorSym)
    with pytest.raises(ValueError, match="does not quantise the output"):
        layer.impl.forward(layer, *[None] * 6, output_scale=torch.ones(1))


def test_batch_invariance_follows_vllms(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with worker(), torch_fp8.batch_invariant(False):
        assert is_ours(make()) and torch_fp8._C.is_batch_invariant()


def test_with_other_hooks_it_steps_aside(log, monkeypatch):
    monkeypatch.setattr(HOST, "_has_stepped_aside", False)
    monkeypatch.setattr(base.AttentionImpl, "forward", lambda self, mask: None)
    with worker():
        assert not is_ours(make()) and not is_ours(make())
    (line,) = lines_of(log)
    assert "steps aside" in line and "takes mask" in line
