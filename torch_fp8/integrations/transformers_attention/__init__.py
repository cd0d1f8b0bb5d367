"""`attn_implementation="torch_fp8"` in transformers, and the FP8 cache that it reads."""

from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface

from torch_fp8.integrations.transformers_attention.cache import IMPLEMENTATION, Fp8Cache
from torch_fp8.integrations.transformers_attention.forward import attention_forward
from torch_fp8.integrations.transformers_attention.masks import make_mask

__all__ = ["Fp8Cache"]

AttentionInterface.register(IMPLEMENTATION, attention_forward)
AttentionMaskInterface.register(IMPLEMENTATION, make_mask)
