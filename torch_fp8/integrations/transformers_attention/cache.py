"""A cache for transformers that holds keys and values in FP8."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from torch_fp8.integrations.transformers_attention.checkpoint_scales import scales_by_layer
from torch_fp8.integrations.transformers_attention.states import Fp8States

IMPLEMENTATION = "torch_fp8"


class Fp8Layer(DynamicLayer):
    """`keys` has the bytes of each token's key and value, and `values` has their two scales, or
    none if they are static. The base class moves only whole tokens and sequences, so its cropping,
    sliding and reordering keep the codes with their scales."""

    supports_early_init = False

    def __init__(self, static_scales: dict[str, Tensor], **options: Any) -> None:
        super().__init__(**options)
        self.static_scales = static_scales

    def _static_scale(self, name: str, states: Tensor) -> Tensor | None:
        if (scale := self.static_scales.get(name)) is None:
            return None
        if len(scale) not in (1, states.shape[1]):
            raise ValueError(
                f"the checkpoint's {name}_scale has {len(scale)} elements, but it needs 1, or "
                f"{states.shape[1]} for the heads. To do without it, pass checkpoint_scales=False."
            )
        self.static_scales[name] = scale.to(states.device)
        return self.static_scales[name]

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Fp8States, Fp8States]:
        if torch.is_grad_enabled() and (key_states.requires_grad or value_states.requires_grad):
            raise RuntimeError("an Fp8Cache passes no gradient. Call the model in torch.no_grad().")
        k = Fp8States.of(key_states, self._static_scale("k", key_states))
        v = Fp8States.of(value_states, self._static_scale("v", value_states))
        codes = torch.cat([k.codes.view(torch.uint8), v.codes.view(torch.uint8)], -1)
        if self.static_scales:
            codes, _ = super().update(codes, codes[..., :0])
            scale_k, scale_v = k.scale, v.scale
        else:
            codes, scales = super().update(codes, torch.cat([k.scale, v.scale], -1))
            scale_k, scale_v = scales.split(1, -1)
        keys, values = codes.view(k.codes.dtype).split([k.shape[-1], v.shape[-1]], -1)
        return Fp8States(keys, scale_k), Fp8States(values, scale_v)


class Fp8SlidingLayer(Fp8Layer, DynamicSlidingWindowLayer):
    pass


class Fp8Cache(Cache):
    """A growing cache in FP8, to pass to `generate` or to the model.

    Args:
        model: a decoder with `attn_implementation="torch_fp8"`.
        checkpoint_scales: whether to use the KV scales that `torch_fp8.load` found. A layer that
            has none keeps a scale for each token and head.
    """

    def __init__(self, model: Any, checkpoint_scales: bool = True) -> None:
        if model.config.is_encoder_decoder:
            raise ValueError(
                f"Fp8Cache is for decoders, but {type(model).__name__} has an encoder."
            )
        found = model.config.get_text_config(decoder=True)._attn_implementation
        if found != IMPLEMENTATION:
            raise ValueError(
                f"the model's attention implementation is {found!r}, which cannot read an "
                f"Fp8Cache. Call model.set_attn_implementation({IMPLEMENTATION!r}) first."
            )
        scales = scales_by_layer(model) if checkpoint_scales else {}
        layers = DynamicCache(config=model.config).layers
        # Other kinds of layer, such as recurrent ones, stay as transformers makes them.
        for index, layer in enumerate(layers):
            if type(layer) is DynamicLayer:
                layers[index] = Fp8Layer(scales.get(index, {}))
            elif type(layer) is DynamicSlidingWindowLayer:
                window = layer.sliding_window
                layers[index] = Fp8SlidingLayer(scales.get(index, {}), sliding_window=window)
        if not any(isinstance(layer, Fp8Layer) for layer in layers):
            raise ValueError(f"{type(model).__name__} has no layer that caches plain keys.")
        super().__init__(layers=layers)
