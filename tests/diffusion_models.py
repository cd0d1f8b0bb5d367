"""Tiny diffusers models with random weights, and inputs for them."""

import diffusers
import torch
from torch import randn

_BLOCKS = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4}
_UNET = {"block_out_channels": (32, 64), "layers_per_block": 1, "sample_size": 8}
_IMAGE, _VIDEO = (1, 4, 8, 8), (1, 4, 2, 8, 8)


def _inputs(shape, first="hidden_states", **others):
    text = {"encoder_hidden_states": randn(1, 6, 32), "timestep": torch.tensor([1.0])}
    return {name: x for name, x in {first: randn(shape), **text, **others}.items() if x is not None}


def _positions(axes):
    return {"img_ids": torch.rand(16, axes), "txt_ids": torch.zeros(6, axes)}


def _mask():
    return torch.ones(1, 6, dtype=torch.bool)


_FLUX = {**_BLOCKS, "num_single_layers": 1, "joint_attention_dim": 32}
# By class: its arguments, and what makes its inputs.
MODELS = {
    "FluxTransformer2DModel": (
        {**_FLUX, "pooled_projection_dim": 32, "axes_dims_rope": (4, 4, 8)},
        lambda: _inputs((1, 16, 4), pooled_projections=randn(1, 32), **_positions(3)),
    ),
    "Flux2Transformer2DModel": (
        {**_FLUX, "axes_dims_rope": (4, 4, 4, 4)},
        lambda: _inputs((1, 16, 4), guidance=torch.ones(1), **_positions(4)),
    ),
    "SD3Transformer2DModel": (
        _BLOCKS
        | {"joint_attention_dim": 32, "caption_projection_dim": 32, "pooled_projection_dim": 32},
        lambda: _inputs(_IMAGE, pooled_projections=randn(1, 32)),
    ),
    "QwenImageTransformer2DModel": (
        {**_BLOCKS, "joint_attention_dim": 32, "axes_dims_rope": (8, 4, 4)},
        lambda: _inputs((1, 16, 4), img_shapes=[(1, 4, 4)], encoder_hidden_states_mask=_mask()),
    ),
    "PixArtTransformer2DModel": (
        {**_BLOCKS, "cross_attention_dim": 32, "caption_channels": 32, "sample_size": 8},
        lambda: _inputs(_IMAGE, added_cond_kwargs={}),
    ),
    "DiTTransformer2DModel": (
        {**_BLOCKS, "sample_size": 8},
        lambda: _inputs(_IMAGE, encoder_hidden_states=None, class_labels=torch.tensor([3])),
    ),
    "SanaTransformer2DModel": (
        _BLOCKS
        | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16}
        | {"cross_attention_dim": 32, "caption_channels": 32},
        lambda: _inputs(_IMAGE),
    ),
    "WanTransformer3DModel": (
        {**_BLOCKS, "attention_head_dim": 24, "text_dim": 32, "ffn_dim": 64},
        lambda: _inputs(_VIDEO),
    ),
    "HunyuanVideoTransformer3DModel": (
        _BLOCKS
        | {"num_single_layers": 1, "num_refiner_layers": 1, "rope_axes_dim": (4, 4, 8)}
        | {"text_embed_dim": 32, "pooled_projection_dim": 32, "guidance_embeds": False},
        lambda: _inputs(_VIDEO, encoder_attention_mask=_mask(), pooled_projections=randn(1, 32)),
    ),
    "CogVideoXTransformer3DModel": (
        _BLOCKS
        | {"text_embed_dim": 32, "max_text_seq_length": 6}
        | {"sample_width": 8, "sample_height": 8, "sample_frames": 5},
        lambda: _inputs((1, 2, 4, 8, 8)),
    ),
    "LTXVideoTransformer3DModel": (
        {**_BLOCKS, "cross_attention_dim": 32, "caption_channels": 32},
        lambda: _inputs(
            (1, 32, 4), encoder_attention_mask=_mask(), num_frames=2, height=4, width=4
        ),
    ),
    "UNet2DModel": (
        _UNET
        | {"in_channels": 4, "down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
        | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
        lambda: _inputs(_IMAGE, "sample", encoder_hidden_states=None),
    ),
    "UNet2DConditionModel": (
        _UNET
        | {"cross_attention_dim": 32, "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
        | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"), "use_linear_projection": True},
        lambda: _inputs(_IMAGE, "sample"),
    ),
    "UNet3DConditionModel": (
        _UNET
        | {"cross_attention_dim": 32, "down_block_types": ("CrossAttnDownBlock3D", "DownBlock3D")}
        | {"up_block_types": ("UpBlock3D", "CrossAttnUpBlock3D"), "attention_head_dim": 8},
        lambda: _inputs(_VIDEO, "sample"),
    ),
}


def build(name):
    arguments, inputs = MODELS[name]
    return getattr(diffusers, name)(**arguments).eval(), inputs()
