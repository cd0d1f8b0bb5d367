"""The products and the attention of a Hugging Face model, from its config alone."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_fp8.checkpoints import hugging_face, schemes
from torch_fp8.formats import DTYPES, FOUR_BIT_DTYPES, NAMES, half_like
from torch_fp8.four_bit import LEAST_GROUP
from torch_fp8.nn import expert_layers, experts, selection
from torch_fp8.nn.linear import weight_of
from torch_fp8.recipes import CODE_DTYPES, RECIPES, hidden_layout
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
    part_of_moe: str = ""  # The name of its weight, if `moe` runs it.
    scheme: schemes.Scheme | None = None  # As a checkpoint has it.


def _layers(model: torch.nn.Module) -> Iterator[_Layer]:
    chosen = {layer for sharers in selection.layers_to_convert(model) for layer in sharers}
    for name, module in model.named_modules():
        if module in chosen and experts.is_experts(module):
            weights = experts.weights_of(module)
            is_fused = expert_layers.recognize_gate(module, weights["down_proj"].shape[-1])
            for part, weight in weights.items():
                groups, n, k = weight.shape
                yield _Layer(f"{name}.{part}", n, k, groups, part if is_fused else "")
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


def _in_checkpoint(layers: Iterable[_Layer], config: Any) -> Iterator[_Layer]:
    """Those that it has quantised, each with its scheme."""
    scheme_of, described = schemes.read(config), schemes.described(config)
    for layer in layers:
        parent, _, last = layer.name.rpartition(".")
        # Most files have experts one by one, with the gate apart.
        apart = [f"{parent}.0.{last.replace('gate_up', 'gate')}"] * bool(layer.groups)
        names = [layer.name, *apart]
        found = [scheme_of(name, "") for name in names] + [scheme_of(layer.name, "Linear")]
        scheme = next(filter(None, found), None)
        if scheme and not any(schemes.is_left_wide(described, name) for name in names):
            yield layer._replace(scheme=scheme)


def _as_served(scheme: schemes.Scheme, template: Problem) -> Problem:
    """`template` with the types and the scaling that a loaded layer runs with."""
    a = NAMES[half_like(DTYPES[template.out])] if scheme.inputs is None else template.a
    if scheme.is_fp8:
        by_row = scheme.scaling == "tensor" and scheme.inputs == "row"
        return template._replace(a=a, scaling="row" if by_row else scheme.scaling)
    b = NAMES[CODE_DTYPES[scheme.scaling]]
    # A 4-bit problem's scaling is that of its global scale.
    scaling = "row" if scheme.scaling in ("int8", "nvfp4") else "tensor"
    return template._replace(a=a if scheme.inputs is None else b, b=b, scaling=scaling)


def as_served(config: Any, template: Problem) -> Problem:
    """The same for the usual layer of a checkpoint."""
    is_quantized = getattr(config, "quantization_config", None)
    scheme = schemes.read(config)("", "Linear") if is_quantized else None
    return _as_served(scheme, template) if scheme else template


def _as_moe_runs(problem: Problem, part: str) -> Problem:
    """With FP8 inputs, the first product quantises the hidden rows, in blocks that the second then
    has to scale."""
    gated = part == "gate_up_proj"
    if problem.a == "int8" or DTYPES[problem.a].itemsize > 1:
        return problem._replace(gated=gated)
    is_packed = DTYPES[problem.b] in FOUR_BIT_DTYPES
    hidden = hidden_layout(RECIPES[problem.scaling].input.name, is_packed)
    if gated:
        return problem._replace(gated=True, out=problem.a, out_scaling=hidden.name)
    if part == "down_proj" and is_packed:
        return problem._replace(scaling=hidden.name)
    if part == "down_proj" and problem.scaling in ("tensor", "row"):
        return problem._replace(
            scaling="block" if hidden.matrix_shape(1, problem.k)[1] > 1 else "row"
        )
    return problem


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
    if served and getattr(config, "quantization_config", None):
        layers = list(_in_checkpoint(layers, config))
    layers = [_shard(layer, ranks, text) for layer in layers]
    layers = _joined(layers) if fused or template.gated else layers
    if template.gated:
        layers = [x for x in layers if x.name.endswith(_GATED) and not x.groups]
        if not layers:
            raise ValueError(f"--gated needs a dense {' or '.join(_GATED)}, and the model has none")
    problems: Counter[Problem] = Counter()
    for m, (_, n, k, groups, part, scheme) in itertools.product(rows, layers):
        slots = m * (_experts_per_token(text) if groups else 1)
        kind = _as_served(scheme, template) if scheme else template
        if DTYPES[kind.b] in FOUR_BIT_DTYPES and k % LEAST_GROUP:
            continue  # It stays wide.
        problem = kind._replace(m=slots, n=n, k=k, groups=groups)
        problems[(_as_moe_runs(problem, part) if part else problem).check()] += 1
    return problems
