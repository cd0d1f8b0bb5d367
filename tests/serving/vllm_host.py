"""Starts vLLM on the mocked card as a worker would, and describes the checkpoint formats."""

from collections.abc import Callable
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from oracle import BF16
from serving import card

card.plug_in()

import vllm.platforms  # noqa: E402
from vllm.platforms.rocm import RocmPlatform  # noqa: E402
from vllm.plugins import load_general_plugins  # noqa: E402

vllm.platforms._current_platform = RocmPlatform()
load_general_plugins()

from vllm import _custom_ops  # noqa: E402
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config  # noqa: E402
from vllm.distributed import parallel_state  # noqa: E402
from vllm.model_executor.kernels import linear as kernels  # noqa: E402
from vllm.model_executor.layers.quantization import get_quantization_config  # noqa: E402
from vllm.utils.torch_utils import set_default_torch_dtype  # noqa: E402

from torch_fp8.integrations.vllm import HOST, linear  # noqa: E402

# What the entry point alone has done, before any test changes the mode.
PLACED = {name: getattr(kernels, name)[vllm.platforms.PlatformEnum.ROCM] for name in linear.LISTED}
STATIC = 2**-4 * 1.25


def _static_quantize(x, scale):
    return (x.float() / scale).to(card.NATIVE), scale


# vLLM's loaders call these two, which need a GPU.
_custom_ops.scaled_fp8_quant = _static_quantize
torch.accelerator.empty_cache = lambda: None

CONFIG = VllmConfig(device_config=DeviceConfig("cpu"))
_TEXT = SimpleNamespace(model_type="llama")
CONFIG.model_config = SimpleNamespace(
    dtype=BF16, hf_config=_TEXT, hf_text_config=_TEXT, quantization=None, quantization_config=None
)


@contextmanager
def worker(mode="all", rank=0, ranks=1):
    """One rank of a server. No other ranks exist, so a test adds up their results itself."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_TP", "_DP", "_PCP"):
            size, index = (ranks, rank) if name == "_TP" else (1, 0)
            group = SimpleNamespace(world_size=size, rank_in_group=index, all_reduce=lambda x: x)
            patch.setattr(parallel_state, name, group)
        patch.setattr(HOST, "mode", mode)
        linear.enter_lists(linear.LISTED)
        with set_current_vllm_config(CONFIG), set_default_torch_dtype(BF16), torch.no_grad():
            yield


def lines_of(log):
    """The plugin's, without those of vLLM itself."""
    return [each.message for each in log.records if each.name == HOST._logger.name]


def kernel_of(layer):
    owners = (getattr(layer, "scheme", None), layer.quant_method)
    names = ("fp8_linear", "linear_kernel", "ocp_mx_linear", "kernel")
    return next(filter(None, (getattr(owner, name, None) for owner in owners for name in names)))


def is_ours(layer):
    return isinstance(kernel_of(layer), linear.Kernel)


class Format(NamedTuple):
    method: str
    config: dict
    weights: str
    inputs: str | float | None
    scale_name: str = "weight_scale"
    store_scale: Callable = torch.clone

    def quant_config(self):
        config = {"quant_method": self.method, **self.config}
        return get_quantization_config(self.method).from_config(config)

    def tensors(self, weight):
        tensors = {"weight": weight.codes, self.scale_name: self.store_scale(weight.scale)}
        if self.inputs == STATIC:
            tensors["input_scale"] = torch.tensor([STATIC], dtype=torch.float32)
        return tensors

    def input_scaling(self):
        """vLLM doubles a static scale when it reads a weight as FNUZ."""
        return 2 * STATIC if self.inputs == STATIC and card.TARGET == "gfx942" else self.inputs


def compressed(weights, inputs, kind="float-quantized"):
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {"targets": ["Linear"], "weights": fp8 | weights}
    group["input_activations"] = inputs and fp8 | inputs
    return {"config_groups": {"group_0": group}, "format": kind, "ignore": []}


def quark(scheme, inputs, **options):
    weight = {"dtype": "fp8_e4m3", "qscheme": scheme, "is_dynamic": False, "symmetric": True}
    both = {"weight": weight | options, "input_tensors": weight | inputs}
    export = {"kv_cache_group": [], "pack_method": "reorder"}
    rest = {"layer_quant_config": {}, "layer_type_quant_config": {}, "exclude": []}
    return {"global_quant_config": both, "export": export, **rest}


_TENSOR, _CHANNEL = {"strategy": "tensor"}, {"strategy": "channel"}
_BLOCK = {"strategy": "block", "block_structure": [128, 128]}
_GROUP = {"strategy": "group", "group_size": 128, "dynamic": True}
_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_QUARK_GROUP = {"qscheme": "per_group", "group_size": 128, "is_dynamic": True}
_CT = "compressed-tensors"
DYNAMIC = {"activation_scheme": "dynamic"}

FORMATS = {
    "fp8_static": Format("fp8", {"activation_scheme": "static"}, "tensor", STATIC),
    "fp8_dynamic": Format("fp8", DYNAMIC, "tensor", "row"),
    "fp8_block": Format(
        "fp8", DYNAMIC | {"weight_block_size": [128, 128]}, "block", "1x128", "weight_scale_inv"
    ),
    "ct_static": Format(_CT, compressed(_TENSOR, _TENSOR), "tensor", STATIC),
    "ct_row": Format(
        _CT, compressed(_CHANNEL, {"strategy": "token", "dynamic": True}), "row", "row"
    ),
    "ct_block": Format(_CT, compressed(_BLOCK, _GROUP), "block", "1x128"),
    "ct_mx": Format(_CT, compressed(_MX, _MX | {"dynamic": True}, "mxfp8-quantized"), "mx", "mx"),
    "ct_tensor_only": Format(_CT, compressed(_TENSOR, None), "tensor", None),
    "ct_row_only": Format(_CT, compressed(_CHANNEL, None), "row", None),
    "ct_block_only": Format(_CT, compressed(_BLOCK, None), "block", None),
    "quark_static": Format("quark", quark("per_tensor", {}), "tensor", STATIC),
    "quark_row": Format(
        "quark",
        quark("per_channel", {"is_dynamic": True}),
        "row",
        "row",
        store_scale=torch.flatten,
    ),
    "quark_block": Format(
        "quark", quark("per_block", _QUARK_GROUP, block_size=[128, 128]), "block", "1x128"
    ),
    "modelopt_block": Format(
        "modelopt",
        {"quant_algo": "FP8_PB_WO"},
        "block",
        "1x128",
        store_scale=lambda scale: scale[:, None, :, None],
    ),
    "modelopt_mx": Format("modelopt_mxfp8", {"quant_algo": "MXFP8"}, "mx", "mx"),
    "modelopt_static": Format("modelopt", {"quant_algo": "FP8"}, "tensor", STATIC),
    "modelopt_row": Format(
        "modelopt",
        {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        "row",
        "row",
        store_scale=torch.flatten,
    ),
}
