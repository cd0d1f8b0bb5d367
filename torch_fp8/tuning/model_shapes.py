"""The products and the attention of a Hugging Face model, from its config alone."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_fp8.checkpoints import hugging_face, schemes
from torch_fp8.formats import DTYPES, FOUR_BIT_DTYPES
from torch_fp8.four_bit import GROUPS, LEAST_GROUP
from torch_fp8.nn import expert_layers, experts, selection
from torch_fp8.nn.linear import weight_of
from torch_fp8.tuning import layer_calls
from torch_fp8.tuning.problem import Problem

# How tensor parallelism treats a layer, by the end of its name. All others have their N divided.
_SPLIT_ALONG_K = (
    "o_proj",
    "out_proj",
    "down_proj",
    "c_proj",
    "fc2",
    "wo",
    "w2",
    "dense",
    "dense_4h_to_h",
    "o",
)
_WHOLE = ("q_a_proj", "kv_a_proj_with_mqa")
# Serving engines join each of these sets of siblings into one layer.
_JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), _WHOLE)
_GATED = ("gate_proj", "gate_up_proj")


class _Layer(NamedTuple):
    name: str
    n: int
    k: int
    groups: int = 0
    gate: expert_layers.Gate | None = None  # Of its experts, if `moe` has it.
    scheme: schemes.Scheme | None = None  # As a checkpoint has it.
    in_halves: bool = False

    @property
    def weight(self) -> layer_calls.Weight:
        return layer_calls.Weight(self.n, self.k, self.groups, self.scheme, self.in_halves)


def _layers(model: torch.nn.Module) -> Iterator[_Layer]:
    chosen = {layer for sharers in selection.layers_to_convert(model) for layer in sharers}
    for name, module in model.named_modules():
        if module in chosen and experts.is_experts(module):
            weights = experts.weights_of(module)
            gate = expert_layers.recognize_gate(module, weights["down_proj"].shape[-1])
            for part, weight in weights.items():
                groups, n, k = weight.shape
                yield _Layer(f"{name}.{part}", n, k, groups, gate)
        elif module in chosen:
            yield _Layer(name, *weight_of(module).shape)


def _shard(layer: _Layer, ranks: int, config: Any) -> _Layer:
    last = layer.name.rpartition(".")[2]
    if last in _WHOLE:
        return layer
    if last in ("k_proj", "v_proj"):  # With more ranks than heads, each has a copy of one head.
        ranks = min(ranks, getattr(config, "num_key_value_heads", None) or ranks)
    along_k = last in _SPLIT_ALONG_K and not layer.name.endswith("intermediate.dense")
    size = layer.k if along_k else layer.n
    if size % ranks:
        raise ValueError(f"{layer.name} has {size} features, which {ranks} ranks cannot share")
    return layer._replace(k=size // ranks) if along_k else layer._replace(n=size // ranks)


def _joined(layers: Iterable[_Layer]) -> list[_Layer]:
    widths: Counter[_Layer] = Counter()
    for layer in layers:
        parent, _, last = layer.name.rpartition(".")
        first = next((names[0] for names in _JOINED if last in names), last)
        widths[layer._replace(name=f"{parent}.{first}", n=0)] += layer.n
    return [layer._replace(n=n) for layer, n in widths.items()]


def _experts_per_token(config: Any) -> int:
    for name in ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"):
        if isinstance(count := getattr(config, name, None), int):
            return count
    raise ValueError("the config has experts, but no num_experts_per_tok")


def _is_stored_in_halves(model: torch.nn.Module, name: str, method: str) -> bool:
    """Whether a checkpoint has these experts' gate and up rows apart. Only its tensors could say
    for certain, so this goes by the habits of the exporter and of the model's family."""
    if method in ("torch_fp8", "compressed-tensors"):
        return method == "compressed-tensors"
    published = hugging_face.as_published(model, {name: model.get_parameter(name)})
    return all(weight.dim() == 2 for weight in published.values())


def _in_checkpoint(model: Any, layers: Sequence[_Layer], config: Any) -> Iterator[_Layer]:
    """Those that it has quantised, each with its scheme."""
    scheme_of, described = schemes.read(config), schemes.described(config)
    stacks = (x.name for x in layers if x.groups and x.name.endswith("gate_up_proj"))
    first = next(stacks, None)
    in_halves = bool(first and _is_stored_in_halves(model, first, described["quant_method"]))
    for layer in layers:
        parent, _, last = layer.name.rpartition(".")
        # Most files have experts one by one, with the gate apart.
        apart = [f"{parent}.0.{last.replace('gate_up', 'gate')}"] * bool(layer.groups)
        names = [layer.name, *apart]
        found = [scheme_of(name, "") for name in names] + [scheme_of(layer.name, "Linear")]
        scheme = next(filter(None, found), None)
        if scheme and not any(schemes.is_left_wide(described, name) for name in names):
            is_split = in_halves and bool(layer.groups) and last == "gate_up_proj"
            yield layer._replace(scheme=scheme, in_halves=is_split)


def is_quantized(config: Any) -> bool:
    """A multimodal model may say so only in its text's config."""
    configs = (config, config.get_text_config())
    return any(getattr(each, "quantization_config", None) for each in configs)


def _stays_wide(layer: _Layer, template: Problem) -> bool:
    if layer.scheme:
        return layer.scheme.scaling in GROUPS and layer.k % LEAST_GROUP != 0
    return DTYPES[template.b] in FOUR_BIT_DTYPES and layer.k % LEAST_GROUP != 0


def _products(
    layers: Iterable[_Layer], template: Problem, tokens: int, config: Any
) -> Iterator[Problem]:
    for _, siblings in itertools.groupby(layers, lambda layer: layer.name.rpartition(".")[0]):
        first, *others = siblings
        if first.gate and others:
            up, down, top_k = first.weight, others[0].weight, _experts_per_token(config)
            yield from layer_calls.of_experts(tokens, top_k, up, down, first.gate, template)
            continue
        for layer in (first, *others):
            rows = tokens * (_experts_per_token(config) if layer.groups else 1)
            yield layer_calls.of_linear(rows, layer.weight, template)


def _attention_of(layer: Any, template: Problem, ranks: int) -> Problem:
    heads = getattr(layer, "num_attention_heads", None)
    if not isinstance(heads, int) or getattr(layer, "kv_lora_rank", None):
        raise ValueError("--keys needs a model whose cache holds heads of keys and values")
    if heads % ranks:
        raise ValueError(f"the model has {heads} heads, which {ranks} ranks cannot share")
    return template._replace(
        k=getattr(layer, "head_dim", None) or layer.hidden_size // heads,
        heads=heads // ranks,
        kv_heads=max((getattr(layer, "num_key_value_heads", None) or heads) // ranks, 1),
        queries=1,
    )


def decoding(
    config: Any, template: Problem, sequences: Sequence[int], keys: Sequence[int], ranks: int = 1
) -> Counter[Problem]:
    """Each layer's attention for one new token of each sequence, on one of `ranks`."""
    text, problems = config.get_text_config(), Counter[Problem]()
    kinds = getattr(text, "layer_types", None) or [None] * text.num_hidden_layers
    for index, kind in enumerate(kinds):
        layer = text.per_layer_config[index] if getattr(text, "is_heterogeneous", False) else text
        if kind in (None, "full_attention", "sliding_attention"):
            attention = _attention_of(layer, template, ranks)
            window = None if kind == "full_attention" else getattr(layer, "sliding_window", None)
            problems.update(
                attention._replace(m=m, n=min(n, window or n)).check()
                for m, n in itertools.product(sequences, keys)
            )
    if not problems:
        raise ValueError("--keys needs a model with full or sliding attention")
    return problems


def derive(
    config: Any,
    template: Problem,
    rows: Iterable[int],
    ranks: int = 1,
    fused: bool = False,
    served: bool = False,
) -> Counter[Problem]:
    """The layers that `convert` would replace, on one of `ranks` tensor-parallel ranks. A gated
    template takes only the joined gate and up layers. With `served`, a quantised checkpoint's
    layers have the types and scalings that `load` gives them."""
    with torch.device("meta"):
        model = hugging_face.build(config)
    text = config.get_text_config()
    layers = list(_layers(model))
    if served and is_quantized(config):
        layers = list(_in_checkpoint(model, layers, config))
    layers = [_shard(layer, ranks, text) for layer in layers]
    layers = _joined(layers) if fused or template.gated else layers
    if template.gated:
        layers = [
            x._replace(in_halves=x.name.endswith(".gate_proj"))
            for x in layers
            if x.name.endswith(_GATED) and not x.groups
        ]
        if not layers:
            raise ValueError(f"--gated needs a dense {' or '.join(_GATED)}, and the model has none")
    layers = [layer for layer in layers if not _stays_wide(layer, template)]
    return Counter(problem for m in rows for problem in _products(layers, template, m, text))
