"""vLLM's attention back end on `paged_attention` and `append_to_cache`."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.platforms import current_platform
from vllm.v1.attention import backend as base

import torch_fp8
from torch_fp8.formats import FP8_DTYPES, NAMES
from torch_fp8.integrations.serving.host import Unsupported, parameters_of, require_parameters
from torch_fp8.integrations.vllm import attention_name, schemes

# The OCP and FNUZ types for each `--kv-cache-dtype`. vLLM adjusts its scales to the encoding.
_E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_CACHE_DTYPES = {
    "fp8": _E4M3,
    "fp8_e4m3": _E4M3,
    "fp8_e5m2": (torch.float8_e5m2, torch.float8_e5m2fnuz),
}


@dataclass
class Metadata:
    """These are views of vLLM's own buffers, so a captured graph reads each new batch."""

    block_table: Tensor
    query_offsets: Tensor
    key_lengths: Tensor


class MetadataBuilder(base.AttentionMetadataBuilder):
    _cudagraph_support = base.AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        """vLLM declares this abstract."""
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        """Each row of the table also lists the common prefix's pages, so that needs no cascade."""
        batch = common_attn_metadata
        if batch.causal is not True:
            raise Unsupported("torch_fp8 does not take a batch with bidirectional attention")
        sequences = len(batch.seq_lens)
        offsets = batch.query_start_loc[1 : sequences + 1]
        return Metadata(batch.block_table_tensor[:sequences], offsets, batch.seq_lens)

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """The views are already up to date."""


def _cache_scales(layer: Any) -> tuple[Tensor, Tensor]:
    """For the layer or for each head. A shared cache has those of the layer that writes it."""
    while (target := layer.kv_sharing_target_layer_name) is not None:
        layer = get_forward_context().no_compile_layers[target]
    return layer._k_scale.view(-1, 1, 1), layer._v_scale.view(-1, 1, 1)


class TorchFp8AttentionImpl(base.AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
        **options: Any,
    ) -> None:
        for name, value in {"alibi_slopes": alibi_slopes, **options}.items():
            if value is not None:
                raise Unsupported(f"torch_fp8 does not take the option {name}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.window, self.sinks = float(scale), sliding_window, sinks
        self.soft_cap = logits_soft_cap or None  # To vLLM, zero also means none.
        self.kv_cache_dtype = kv_cache_dtype
        self.cache_dtype = _CACHE_DTYPES[kv_cache_dtype][current_platform.is_fp8_fnuz()]
        schemes.announce(f"attention with an {NAMES[self.cache_dtype]} KV cache")

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """vLLM's bytes are [pages, kv_heads, page_size, a key and then its value]."""
        k_cache, v_cache = kv_cache.view(self.cache_dtype).split(self.head_size, -1)
        return k_cache, v_cache

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        # A padding token has a slot of -1 in a full graph, and otherwise none.
        tokens = min(len(key), len(slot_mapping))
        torch_fp8.append_to_cache(
            key[:tokens],
            value[:tokens],
            *self._caches(kv_cache),
            slot_mapping[:tokens],
            *_cache_scales(layer),
        )

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise Unsupported("torch_fp8 does not quantise the output of attention")
        if attn_metadata is None:  # vLLM is measuring its memory, and has no cache yet.
            return output.zero_()
        scale_q = None
        if query.dtype in FP8_DTYPES:  # Some models quantise it themselves.
            heads_for_each = self.num_heads // layer._q_scale.numel()
            scale_q = layer._q_scale.repeat_interleave(heads_for_each).view(-1, 1)
        return torch_fp8.paged_attention(
            query,
            *self._caches(kv_cache),
            attn_metadata.block_table,
            attn_metadata.query_offsets,
            attn_metadata.key_lengths,
            scale_q,
            *_cache_scales(layer),
            softmax_scale=self.scale,
            window=self.window,
            soft_cap=self.soft_cap,
            sinks=self.sinks,
            out=output,
        )


class TorchFp8AttentionBackend(base.AttentionBackend):
    """vLLM's defaults refuse what is not named here, such as MLA and context parallelism."""

    supported_kv_cache_dtypes = tuple(_CACHE_DTYPES)
    forward_includes_kv_cache_update = False

    supports_sink = supports_sliding_window = staticmethod(schemes.always)
    supports_per_head_quant_scales = supports_batch_invariance = staticmethod(schemes.always)

    @staticmethod
    def get_name() -> str:
        return attention_name.NAME

    @staticmethod
    def get_impl_cls() -> type[TorchFp8AttentionImpl]:
        return TorchFp8AttentionImpl

    @staticmethod
    def get_builder_cls() -> type[MetadataBuilder]:
        return MetadataBuilder

    @staticmethod
    def get_supported_head_sizes() -> list[int]:
        return list(range(16, 257, 16))

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [base.MultipleOf(8)]

    @staticmethod
    def supports_combination(*_: Any) -> str | None:
        """vLLM asks this however the back end was chosen."""
        _check_hooks()
        try:
            schemes.require_device()
        except Unsupported as error:
            return f"torch_fp8 has no kernels for {error}"
        return None


def _check_hooks() -> None:
    for ours in (TorchFp8AttentionBackend, TorchFp8AttentionImpl, MetadataBuilder):
        if inspect.isabstract(ours):
            raise TypeError(f"attention needs {', '.join(sorted(ours.__abstractmethods__))}")
    impl = TorchFp8AttentionImpl
    require_parameters(base.AttentionImpl.__init__, parameters_of(impl.__init__)[:-1])  # No sinks.
    require_parameters(base.AttentionImpl.forward, parameters_of(impl.forward))
    require_parameters(base.AttentionMetadataBuilder.build, parameters_of(MetadataBuilder.build))
    # Without this flag, vLLM would never call `do_kv_cache_update`.
    if not hasattr(base.AttentionBackend, "forward_includes_kv_cache_update"):
        raise TypeError("attention has no separate update of its cache")
