"""Has an exporter write tiny random models, each with the logits that the exporter computes for it.

    python tests/data/exports/export.py llmcompressor|quark|modelopt [NAME...]

The folders here are from llmcompressor 0.15, amd-quark 0.13 and nvidia-modelopt 0.49, with
transformers 5.21. The tests need none of those.
"""

import copy
import shutil
import sys
import tempfile
import types
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

TOKENS = torch.arange(24).view(1, 24) * 7 % 32
# Every token goes to both experts, so that no rounding can change the routing.
FAMILIES = {
    "llama": {},
    "mixtral": {"num_local_experts": 2},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


def write_wide(family, width, folder, kv_heads=1):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width, "head_dim": 16, "vocab_size": 32}
    counts = {
        "num_hidden_layers": 1,
        "num_attention_heads": width // 16,
        "num_key_value_heads": kv_heads,
    }
    tokens = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        family, **sizes, **counts, **tokens, **FAMILIES[family]
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            torch.nn.init.normal_(parameter, std=1 if "embed" in name else 0.7 * width**-0.5)
    model.save_pretrained(folder)


def opened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def batches():
    return torch.utils.data.DataLoader([{"input_ids": TOKENS[0]}])


def llmcompressor(source, folder, scheme):
    import llmcompressor
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.utils.dev import load_context

    with load_context():
        model = opened(source)
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"} if "+kv" in scheme else None
    recipe = QuantizationModifier(
        targets="Linear",
        scheme=scheme.removesuffix("+kv"),
        ignore=["lm_head", "re:.*gate$", "re:.*router$"],
        kv_cache_scheme=cache,
    )
    data = {"dataset": batches(), "pipeline": "basic"} if scheme.split("+")[0] == "FP8" else {}
    llmcompressor.oneshot(model=model, recipe=recipe, processor=object(), **data)
    logits = model(TOKENS).logits
    model.save_pretrained(folder)
    return logits


def quark(source, folder, scheme):
    # FP8 needs nothing of its C++ extension, which takes minutes to compile.
    extensions = sys.modules["quark.torch.kernel.hw_emulation.extensions"] = types.ModuleType("")
    extensions.kernel_ext = None
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
    from quark.torch.quantization.config.config import RotationConfig
    from quark.torch.utils.llm.model_preparation import preprocess_for_quantization

    preprocess_for_quantization(model := opened(source))
    config = LLMTemplate.get(model.config.model_type).get_config(
        scheme.split("+")[0], kv_cache_scheme="fp8" if "+kv" in scheme else None
    )
    if "+rotation" in scheme:
        norm = "model.layers.layer_id.post_attention_layernorm"
        step = {"prev_modules": ["model.layers.layer_id.self_attn.o_proj"], "norm_module": norm}
        step["next_modules"] = ["model.layers.layer_id.mlp.up_proj"]
        layers = {"first_layer": [step], "middle_layers": [step], "last_layer": []}
        config.algo_config = [RotationConfig(layers, rotation_size=32, online_r1_rotation=True)]
    quantizer = ModelQuantizer(config)
    model = quantizer.quantize_model(model, batches())
    logits = model(TOKENS).logits
    export_safetensors(quantizer.freeze(model), folder)
    return logits


def modelopt(source, folder, scheme):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(mtq, f"{scheme}_CFG"))
    model = mtq.quantize(opened(source), config, lambda model: model(TOKENS))
    logits = model(TOKENS).logits
    export_hf_checkpoint(model, export_dir=folder)
    return logits


# By name: the family, its width and the exporter's scheme.
EXPORTS = {
    llmcompressor: {
        "llama_block": ("llama", 128, "FP8_BLOCK"),
        "llama_mx": ("llama", 32, "MXFP8"),
        "llama_cache": ("llama", 32, "FP8+kv"),
        "mixtral": ("mixtral", 32, "FP8"),
        "gpt_oss": ("gpt_oss", 32, "FP8_DYNAMIC"),
    },
    quark: {
        "llama_cache": ("llama", 32, "fp8+kv"),
        "llama_rotation": ("llama", 32, "fp8+rotation"),
        "mixtral": ("mixtral", 32, "ptpc_fp8"),
        "gpt_oss": ("gpt_oss", 32, "fp8"),
    },
    modelopt: {
        "llama_rows": ("llama", 32, "FP8_PER_CHANNEL_PER_TOKEN"),
        "qwen3_moe": ("qwen3_moe", 32, "FP8_DEFAULT"),
        "gpt_oss": ("gpt_oss", 32, "FP8_DEFAULT"),
    },
}

if __name__ == "__main__":
    exporter = globals()[sys.argv[1]]
    for name in sys.argv[2:] or EXPORTS[exporter]:
        family, width, scheme = EXPORTS[exporter][name]
        with tempfile.TemporaryDirectory() as source, torch.no_grad():
            write_wide(family, width, source)
            logits = exporter(source, written := Path(source, "written"), scheme)
            (folder := Path(__file__).with_name(f"{sys.argv[1]}_{name}")).mkdir(exist_ok=True)
            for file in (*written.glob("*config.json"), *written.glob("model*")):
                shutil.copy(file, folder)
        save_file({"tokens": TOKENS, "logits": logits.float()}, folder / "expected.safetensors")
