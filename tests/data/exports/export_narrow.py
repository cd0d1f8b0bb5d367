"""Has an exporter write tiny random models with 4-bit or int8 weights, into `narrow/`.

    python tests/data/exports/export_narrow.py EXPORTER [NAME...]

Beside each are one weight as the exporter dequantises it, and the logits of a wide model that has
all such weights. The versions are those of `export.py`, autoawq 0.2.7 and auto-gptq 0.7.1. Of the
last two only the layers are used, which are packed here one by one.
"""

import copy
import importlib.util
import json
import shutil
import sys
import tempfile
import types
from pathlib import Path

import torch
from export import TOKENS, batches, opened, write_wide
from safetensors.torch import load_file, save_file

WIDTH, GROUP = 64, 32


def without_its_init(package):
    """Lets a package's modules be imported when the whole of it cannot."""
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def llmcompressor(source, folder, scheme):
    import llmcompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.utils.dev import load_context

    with load_context():
        model = opened(source)
    group = preset_name_to_scheme(scheme, ["Linear"])
    if scheme == "W8A16":
        group.weights.strategy, group.weights.group_size = "channel", None
    elif group.weights.group_size == 128:
        group.weights.group_size = GROUP
    ignore = ["lm_head", "re:.*gate$", "re:.*router$"]
    recipe = QuantizationModifier(config_groups={"group_0": group}, ignore=ignore)
    data = {"dataset": batches(), "pipeline": "basic"} if scheme == "NVFP4" else {}
    llmcompressor.oneshot(model=model, recipe=recipe, processor=object(), **data)
    wide = copy.deepcopy(model)
    for layer in wide.modules():
        if hasattr(layer, "quantization_scheme"):
            layer.quantization_scheme.input_activations = None
    expected = results_of(wide)
    model.save_pretrained(folder)
    return expected


def quark(source, folder, scheme):
    import ml_dtypes

    # Its C++ extension takes minutes to compile, and only rounds to e2m1 here.
    def rounded(x, *_):
        return torch.from_numpy(x.clamp(-6, 6).numpy().astype(ml_dtypes.float4_e2m1fn).astype("f"))

    extensions = sys.modules["quark.torch.kernel.hw_emulation.extensions"] = types.ModuleType("")
    extensions.kernel_ext = types.SimpleNamespace(fake_quantize_to_low_precision_fp=rounded)
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
    from quark.torch.quantization.config.config import Int8PerChannelSpec, QLayerConfig
    from quark.torch.utils.llm.model_preparation import preprocess_for_quantization

    weight, inputs = (
        Int8PerChannelSpec(
            ch_axis=int(dynamic), is_dynamic=dynamic, symmetric=True
        ).to_quantization_spec()
        for dynamic in (False, True)
    )
    LLMTemplate.register_scheme("int8_rows", QLayerConfig(weight=weight, input_tensors=inputs))
    preprocess_for_quantization(model := opened(source))
    quantizer = ModelQuantizer(LLMTemplate.get(model.config.model_type).get_config(scheme))
    model = quantizer.quantize_model(model, batches())
    wide = copy.deepcopy(model)
    for layer in wide.modules():
        if hasattr(layer, "_input_quantizer"):
            layer._input_quantizer = None
    export_safetensors(quantizer.freeze(model), folder)
    LLMTemplate.unregister_scheme("int8_rows")
    return results_of(wide)


def modelopt(source, folder, scheme):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    config = copy.deepcopy(getattr(mtq, f"{scheme}_CFG"))
    model = mtq.quantize(opened(source), config, lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=folder)
    stored, state = (load_file(Path(each, "model.safetensors")) for each in (folder, source))
    for name, wide in state.items():
        if f"{name}_scale_2" in stored:
            state[name] = NVFP4QTensor(wide.shape, wide.dtype, stored[name]).dequantize(
                scale=stored[f"{name}_scale"],
                double_scale=stored[f"{name}_scale_2"],
                block_sizes={-1: 16},
            )
    return results_with(source, state)


def by_layers(source, folder, config, convert):
    """`convert` takes a tensor and its name, and gives its stored tensors and its new values."""
    stored, state = {}, load_file(Path(source, "model.safetensors"))
    for name, wide in state.items():
        tensors, state[name] = convert(name, wide) or ({name: wide}, wide)
        stored |= {key: each.contiguous() for key, each in tensors.items()}
    folder.mkdir()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    fields = json.loads(Path(source, "config.json").read_text())
    fields["quantization_config"] = config
    (folder / "config.json").write_text(json.dumps(fields, indent=2) + "\n")
    return results_with(source, state)


def int4_layers(pack):
    def convert(name, wide):
        if not name.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            return None
        groups = wide.unflatten(1, (-1, GROUP))
        scales = ((groups.amax(2) - groups.amin(2)) / 14).half().float()
        zeros = (-groups.amin(2) / scales).round()
        linear = torch.nn.Linear(*wide.shape[::-1], bias=False)
        linear.weight.data = wide
        packed, values = pack(linear, scales, zeros)
        stem = name.removesuffix("weight")
        return packed.state_dict(prefix=stem), values.t().float()

    return convert


def awq(source, folder, scheme):
    without_its_init("awq")
    without_its_init("awq.modules.linear")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def pack(linear, scales, zeros):
        layer = WQLinear_GEMM.from_linear(linear, 4, GROUP, False, scales.t(), zeros.t())
        return layer, dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP)

    config = {"bits": 4, "group_size": GROUP, "version": scheme, "zero_point": True}
    return by_layers(source, folder, config | {"quant_method": "awq"}, int4_layers(pack))


def gptq(source, folder, scheme):
    without_its_init("auto_gptq")
    without_its_init("auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda_old import QuantLinear

    def pack(linear, scales, zeros):
        layer = QuantLinear(4, GROUP, linear.in_features, linear.out_features, True)
        layer.pack(linear, scales, zeros, None)
        return layer, layer(torch.eye(linear.in_features))

    config = {"bits": 4, "group_size": GROUP, "desc_act": False, "sym": False}
    return by_layers(source, folder, config | {"quant_method": scheme}, int4_layers(pack))


def openai(source, folder, scheme):
    """As gpt-oss is released. The codes are random, and transformers dequantises them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def convert(name, wide):
        if not name.endswith("_proj"):
            return None
        experts, k, n = wide.shape
        blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values

    wide = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    config = {"modules_to_not_convert": wide, "quant_method": scheme}
    return by_layers(source, folder, config, convert)


def results_of(model):
    layer, identity = model.model.layers[0].self_attn.k_proj, torch.eye(WIDTH)
    weight = (layer(identity) - layer(0 * identity)).t()
    return {"logits": model(TOKENS).logits.float(), "k_proj": weight.contiguous()}


def results_with(source, state):
    state = {name: each.contiguous() for name, each in state.items()}
    save_file(state, Path(source, "model.safetensors"), {"format": "pt"})
    return results_of(opened(source))


# By name: the family and the exporter's scheme.
EXPORTS = {
    llmcompressor: {
        "mxfp4": ("llama", "MXFP4"),
        "nvfp4": ("qwen3_moe", "NVFP4"),
        "int4": ("llama", "W4A16"),
        "int4_zero_points": ("gpt_oss", "W4A16_ASYM"),
        "int8": ("qwen3_moe", "W8A8"),
        "int8_packed": ("llama", "W8A16"),
    },
    quark: {
        "mxfp4": ("gpt_oss", "mxfp4"),
        "int8": ("llama", "int8_rows"),
        "int8_static": ("llama", "int8"),
    },
    modelopt: {"nvfp4": ("qwen3_moe", "NVFP4_DEFAULT"), "nvfp4_a16": ("llama", "W4A16_NVFP4")},
    awq: {"int4": ("qwen3_moe", "gemm")},
    gptq: {"int4": ("llama", "gptq")},
    openai: {"mxfp4": ("gpt_oss", "mxfp4")},
}

if __name__ == "__main__":
    exporter = globals()[sys.argv[1]]
    for name in sys.argv[2:] or EXPORTS[exporter]:
        family, scheme = EXPORTS[exporter][name]
        folder = Path(__file__).with_name("narrow") / f"{sys.argv[1]}_{name}"
        with tempfile.TemporaryDirectory() as source, torch.no_grad():
            write_wide(family, WIDTH, source, kv_heads=2)
            expected = exporter(source, written := Path(source, "written"), scheme)
            folder.mkdir(parents=True, exist_ok=True)
            for file in (*written.glob("*quant_config.json"), *written.glob("model*")):
                shutil.copy(file, folder)
            shutil.copy(written / "config.json", folder)
        save_file({"tokens": TOKENS, **expected}, folder / "expected.safetensors")
