"""Builds a tiny model of any architecture in transformers from its config, and finds it inputs."""

import inspect
import itertools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

# The classes for each model type, with those that have a head first.
CLASSES = {}
for _kind in ("FOR_CAUSAL_LM_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_IMAGE_TEXT_TO_TEXT_", ""):
    for _type, _names in getattr(modeling_auto, f"MODEL_{_kind}MAPPING_NAMES").items():
        CLASSES.setdefault(_type, []).append(_names if isinstance(_names, str) else _names[0])

# A config's fields are capped by name. Each attempt leaves out the last rule of the one before.
_CAPS = (
    {
        r"(n|num)_(?!feat)(\w+_)?(layers?|blocks)|(en|de)coder_layers|depths?|layers": 2,
        r"(attn|expert)_layer_period": 2,
        r"(\w+_)?vocab_size(_\w+)?": 512,
        r"(n|num)_(routed_|local_)?experts|moe_num_experts|zero_expert_num": 4,
        r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|top_k": 2,
        r"n_group|topk_group|first_k_dense_replace|num_dense_layers|attn_layer_offset": 1,
        r"num_kv_shared_layers": 0,
        r"upsample_initial_channel": 32,
        r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim)(_\w+)?|d_ff|n_inner|dff": 96,
    },
    {
        r"(\w+_)?(hidden_size|hidden_dim|embed_dim|embedding_size)|d_model|n_embd|(emb_)?dim": 64,
        r"(\w+_)?(attention_heads|key_value_heads|num_heads|kv_heads)|n_heads?|num_mem_heads": 2,
        r"(q|kv|o)_lora_rank|lru_width|projection_dim|mamba_d_ssm": 128,
        r"mamba_(n_)?heads|n_mamba_heads|n_groups|mamba_n_groups": 2,
    },
    {r"head_dim|d_kv|d_head|kv_channels": 32, r"rotary_dim": 16, r"image_size": 64},
)
# A config works these out from its other fields.
_DERIVED = ("stage_names", "out_features", "out_indices", "per_layer_config")
# Some configs have no default for a field that their model needs.
_NEEDED = {
    **dict.fromkeys(["num_experts_per_tok", "num_key_value_heads", "n_shared_experts"], 2),
    **{"n_routed_experts": 4, "head_dim": 32, "vocab_size": 512, "pad_token_id": 0},
}
_MOST_PARAMETERS = 40e6


def _capped(name, value, caps):
    if isinstance(value, dict):
        return _shrunk(value, caps)
    if isinstance(value, list | tuple) and all(type(each) is int for each in value):
        return [_capped(name, each, caps) for each in value]
    if type(value) is not int:
        return value
    if name.endswith(("token_id", "token_index", "pad_index")) and value >= 512:
        return 256 + value % 256
    return min([value, *(cap for pattern, cap in caps.items() if re.fullmatch(pattern, name))])


def _shrunk(fields, caps):
    small = {name: _capped(str(name), value, caps) for name, value in fields.items()}
    small = {name: value for name, value in small.items() if name not in _DERIVED}
    depth = next(
        (n for n in ("num_hidden_layers", "num_layers") if small.get(n) != fields.get(n)), ""
    )
    for name, value in small.items():
        # A list with an entry for each layer keeps the first, and the first that differs from it.
        if depth and isinstance(value, list) and len(value) == fields[depth]:
            small[name] = [value[0], next((x for x in value if x != value[0]), value[0])]
    return small


def _completed(fields):
    """With what a model needs beyond its defaults, or beyond the caps."""
    fields = {k: _completed(v) if isinstance(v, dict) else v for k, v in fields.items()}
    fields |= {name: value for name, value in _NEEDED.items() if fields.get(name, 0) is None}
    rope = fields.get("rope_parameters") or {}
    if "rope_theta" in rope and fields.get("num_attention_heads") and "hidden_size" in fields:
        size = fields.get("head_dim") or fields["hidden_size"] // fields["num_attention_heads"]
        pairs = int(size * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs // 4, pairs // 4, pairs - 2 * (pairs // 4)]
    if "use_cache" in fields:
        fields["use_cache"] = False
    return fields


def _configs(model_type):
    kind = transformers.CONFIG_MAPPING[model_type]
    fields = kind().to_dict()
    for count in (3, 2, 1):
        caps = {pattern: cap for rules in _CAPS[:count] for pattern, cap in rules.items()}
        yield lambda caps=caps: kind.from_dict(_shrunk(fields, caps))
        yield lambda caps=caps: kind.from_dict(_completed(_shrunk(fields, caps)))
    yield kind


def _field(config, *names, default):
    parts = [getattr(config, name, None) for name in ("vision_config", "audio_config")]
    values = (getattr(each, name, None) for each in (*parts, config) for name in names)
    return next((value for value in values if value), default)


def _inputs(model):
    """Guesses, with those that reach the most of the model first."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    side = _field(config, "image_size", default=64)
    image = (
        _field(config, "num_channels", default=3),
        *([side] * 2 if type(side) is int else side),
    )
    bins = _field(config, "num_mel_bins", "input_feat_per_channel", "feature_size", default=80)
    bins = _field(config, "feature_projection_input_dim", "input_dim", default=bins)
    frames = 2 * _field(config, "max_source_positions", default=32)
    clip = _field(config, "num_frames", default=2)
    shapes = {
        "pixel_values": [(1, *image), (1, clip, *image)],
        "pixel_values_videos": [(1, clip, *image)],
        "input_values": [
            (1, 4000),
            (1, 1, 4000),
            (1, _field(config, "max_length", default=8), bins),
        ],
        "input_features": [(1, 64, bins), (1, bins, frames), (1, 64, 80), (1, 64, 128)],
        "past_values": [(2, _field(config, "context_length", default=8), 1)],
    }
    tokens = torch.randint(3, 20, (2, 12))
    others = [
        {name: torch.randn(each)} for name in shapes if name in takes for each in shapes[name]
    ]
    if "grid_thw" in takes:  # An image of 4 x 4 patches, each flattened.
        patch = _field(config, "patch_size", default=14)
        values = 3 * patch**2 * _field(config, "temporal_patch_size", default=1)
        first, grid = next(iter(takes)), torch.tensor([[1, 4, 4]])
        sizes = [(16, values), (16, 3, patch, patch)]
        others = [{first: torch.randn(size), "grid_thw": grid} for size in sizes]
    texts = [{"input_ids": tokens[:1]}] * ("input_ids" in takes)
    both = [text | other for text in texts for other in others]
    for inputs in (*both, *[{"input_ids": tokens}] * len(texts), *others):
        if "decoder_input_ids" in takes:
            inputs["decoder_input_ids"] = tokens[: len(next(iter(inputs.values())))]
        yield inputs
        if "input_features" in inputs:
            for name in takes.keys() & {"input_features_mask", "attention_mask"}:
                yield inputs | {name: torch.ones(1, 64, dtype=torch.long)}


def _tensors(value):
    if isinstance(value, torch.Tensor):
        yield from [value] * (value.is_floating_point() and value.numel() > 8)
    elif isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        yield from itertools.chain.from_iterable(map(_tensors, parts))


@torch.no_grad()
def output(model, inputs):
    """The first large tensor that the model returns. Some models draw random numbers."""
    torch.manual_seed(0)
    return next(_tensors(model(**inputs))).float()


def _built(kind, config):
    with torch.device("meta"):
        if sum(each.numel() for each in kind(config).parameters()) > _MOST_PARAMETERS:
            raise ValueError("it is too large")
    torch.manual_seed(0)
    model = kind(config).float().eval()
    for parameter in model.parameters():
        if parameter.dim() > 1 and not (parameter.isfinite().all() and parameter.any()):
            torch.nn.init.normal_(parameter, std=0.02)  # Zeros would hide a layer.
    return model


def build(model_type, folder):
    """A model that runs, as transformers loads it from `folder`, and its inputs.

    Raises:
        LookupError: if no attempt gives one. torch_fp8 has no part in that.
    """
    causes = []
    try:
        kinds = [getattr(transformers, name) for name in CLASSES[model_type][:2]]
        for config, kind in itertools.product(_configs(model_type), kinds):
            try:
                model = _built(kind, config())
            except Exception as error:
                causes.append(error)
                continue
            for inputs in _inputs(model):
                try:
                    expected = output(model, inputs)
                    assert expected.isfinite().all() and expected.norm() > 1e-6, "no useful output"
                    model.save_pretrained(folder)
                    loaded, found = kind.from_pretrained(
                        folder, dtype=torch.float32, output_loading_info=True
                    )
                    assert not found["missing_keys"], "transformers does not reload it"
                    return loaded, inputs
                except Exception as error:
                    causes.append(error)
    except Exception as error:
        causes.append(error)
    raise LookupError([repr(each)[:90] for each in causes] or "its inputs are unknown")
