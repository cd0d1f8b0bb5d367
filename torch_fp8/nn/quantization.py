"""Swaps a model's weights for `ScaledTensor`s, and back."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp8 import four_bit, integrations
from torch_fp8.formats import FP8_DTYPES
from torch_fp8.nn import pairing, report, restoration, selection
from torch_fp8.nn.linear import Linear
from torch_fp8.nn.scaled_tensor import WIDE_DTYPES, ScaledTensor, check_flags, check_scaling
from torch_fp8.nn.selection import Skip, Weight

Model = TypeVar("Model", bound=Module)
Staged = list[tuple[Weight, Tensor, torch.device]]


def _is_quantized(weight: Tensor) -> bool:
    return isinstance(weight, ScaledTensor) or weight.dtype in FP8_DTYPES


def _offloaded(model: Module) -> set[Module]:
    """accelerate keeps their weights elsewhere, and leaves placeholders on the meta device."""
    hooks = {module: getattr(module, "_hf_hook", None) for module in model.modules()}
    return {inner for module, hook in hooks.items() if hook for inner in module.modules()}


def _on_disk(model: Module) -> set[Module]:
    """diffusers' group offloading leaves their weights uninitialised."""
    return {
        inner
        for module in model.modules()
        if (hooks := vars(module).get("_diffusers_hook"))
        and (hook := hooks.get_hook("group_offloading"))
        and hook.group.offload_to_disk_path
        for inner in module.modules()
    }


def _refuse_offloaded(name: str, advice: str) -> ValueError:
    return ValueError(f"{name} is offloaded by accelerate. {advice} The model is unchanged.")


def still_wide(model: Module, weights: Sequence[Weight]) -> list[Weight]:
    """Those that are not quantised yet. Raises if one of them cannot be."""
    offloaded, on_disk, wide = _offloaded(model), _on_disk(model), []
    for weight in weights:
        name, (owner, _) = weight.names[0], weight.owners(model)[0]
        tensor = model.get_parameter(name)
        if isinstance(tensor, ScaledTensor) or (isinstance(owner, Linear) and not owner.learns):
            continue
        if tensor.dtype not in WIDE_DTYPES:
            raise TypeError(
                f"{name} is {tensor.dtype}, but only float32, bfloat16 and float16 can be "
                "quantised. The model is unchanged."
            )
        if type(tensor) is not Parameter:
            raise TypeError(
                f"{name} is of type {type(tensor).__name__}. Quantise a model before it is "
                "sharded, and with one library only. The model is unchanged."
            )
        if tensor.is_meta and owner in offloaded:
            raise _refuse_offloaded(
                name, "Pass quantization_config=Fp8Config() to from_pretrained, or quantise first."
            )
        if owner in on_disk:
            raise ValueError(
                f"{name} is offloaded to the disk by diffusers. Quantise first, and offload to the "
                "host's memory. The model is unchanged."
            )
        wide.append(weight)
    return wide


def refuse_nan(name: str, scale: Tensor) -> None:
    if not scale.is_meta and scale.float().isnan().any():
        raise ValueError(f"{name} holds NaN or infinity, so it cannot be quantised.")


def quantized(name: str, wide: Tensor, scaling: str, weight_only: bool, transposed: bool) -> Tensor:
    weight = ScaledTensor.from_float(wide, scaling, weight_only, transposed)
    scale = four_bit.split_zero_points(weight.scale)[0] if scaling == "int4" else weight.scale
    refuse_nan(name, scale)
    return weight


def _set(model: Module, weight: Weight, value: Tensor, requires_grad: bool = False) -> None:
    parameter = Parameter(value, requires_grad)
    for owner, attribute in weight.owners(model):
        setattr(owner, attribute, parameter)


def stage(
    model: Module, weights: Sequence[Weight], scaling: str, weight_only: bool, verbose: bool
) -> Staged:
    """Quantises every weight before the first is swapped, so that a failure changes nothing. They
    wait in the host's memory, so that a full GPU has room."""
    staged = []
    for weight in report.with_progress(weights, report.memory_of(model), verbose):
        wide = model.get_parameter(name := weight.names[0])
        value = quantized(name, wide, scaling, weight_only, weight.transposed)
        staged.append((weight, value if wide.is_meta else value.cpu(), wide.device))
    return staged


def swap(model: Module, staged: Staged) -> None:
    """Each wide weight is freed as it is replaced."""
    while staged:
        weight, value, device = staged.pop()
        _set(model, weight, value.to(device))


def quantize_model(
    model: Model,
    scaling: str = "row",
    weight_only: bool = False,
    skip: Skip = None,
    verbose: bool = True,
) -> Model:
    """Swaps the weights of linear layers and experts for frozen `ScaledTensor`s, in place, and
    returns the model. Its modules and their hooks stay. A failure leaves it as it was.

    A layer from `convert` or `load` becomes the module that it replaced, and keeps its FP8 values.
    Any weight that is already quantised keeps its scaling.

    Args:
        scaling, weight_only: as for `ScaledTensor.from_float`.
        skip: glob patterns of module names to leave alone. By default, the output head: what
            `get_output_embeddings()` returns, any `lm_head`, and a top-level `classifier`, `score`,
            `qa_outputs` or `head`.
        verbose: print what was done, and why any large weight stays wide.
    """
    check_scaling(scaling)
    check_flags(weight_only=weight_only, verbose=verbose)
    before, plan = report.memory_of(model), selection.plan(model, skip, scaling=scaling)
    weights = still_wide(model, plan.weights)
    swap(model, stage(model, weights, scaling, weight_only, verbose))
    restoration.restore(model)
    pairing.pair_weights(model)
    integrations.attach(model, scaling, weight_only)
    if verbose:
        report.show(model, len(weights), plan.reasons, before)
        report.show_kept(model, scaling)
    return model


def dequantize_model(model: Model) -> Model:
    """Gives a model from `quantize_model`, `convert` or `load` wide weights and its own modules
    again, in place, and returns it. The weights have the rounded values, and are trainable."""
    offloaded = _offloaded(model)
    for name, tensor in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if _is_quantized(tensor) and tensor.is_meta and owner in offloaded:
            raise _refuse_offloaded(name, "Remove its hooks first.")
    restoration.refuse_fused(model)
    restoration.restore(model)
    places: dict[Any, list[str]] = {}
    for name, tensor in model.named_parameters(remove_duplicate=False):
        if isinstance(tensor, ScaledTensor):
            places.setdefault(id(tensor), []).append(name)
    with torch.no_grad():
        for names in places.values():
            wide = model.get_parameter(names[0]).dequantize().contiguous()
            _set(model, Weight(names, False), wide, True)
    integrations.detach(model)
    return model
