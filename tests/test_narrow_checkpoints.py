"""4-bit and int8 checkpoints. See `data/exports/export_narrow.py` for where they come from."""

import copy

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from models import TOKENS, assert_near, logits
from safetensors.torch import load_file, save_file
from test_exports import EXPORTS, edited
from test_narrow_tensors import KERNEL_ERROR, SCALINGS, each_scaling, small
from transformers import AutoModelForCausalLM, CompressedTensorsConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import torch_fp8
from torch_fp8 import ScaledTensor
from torch_fp8.checkpoints import hugging_face
from torch_fp8.integrations.transformers import Fp8Config
from torch_fp8.integrations.transformers_attention.checkpoint_scales import scales_by_layer
from torch_fp8.tuning import model_shapes
from torch_fp8.tuning.problem import Problem
from torch_fp8.tuning.steering import observe

NARROW = EXPORTS / "narrow"
NAMES = sorted(each.name for each in NARROW.iterdir())
each_export = pytest.mark.parametrize("name", NAMES)
pytestmark = pytest.mark.filterwarnings("error:the model has no place")
# The exporters' logits are for wide inputs. One scale for all of an int8 input is coarser.
STATIC_ERROR = 0.06
# compressed-tensors may round a scale to bf16, and then the product. Ours is rounded once.
BF16_TWICE = 3 * 2**-8


@torch.no_grad()
def assert_as_exported(model, name):
    expected = load_file(NARROW / name / "expected.safetensors")
    weight = model.model.layers[0].self_attn.k_proj.weight
    torch.testing.assert_close(weight.cpu() + 0, expected["k_proj"], rtol=1e-5, atol=1e-7)
    result = model(expected["tokens"].to(model.device)).logits.cpu()
    assert_near(result, expected["logits"], STATIC_ERROR if "static" in name else KERNEL_ERROR)
    wide = torch_fp8.dequantize_model(copy.deepcopy(model).cpu())
    assert_near(wide(expected["tokens"]).logits, expected["logits"], 1e-4)


@each_export
def test_an_export_has_its_exporters_values(real_device, tmp_path, name):
    model = torch_fp8.load(NARROW / name, real_device)
    assert_as_exported(model, name)
    for key, weight in model.model.layers.named_parameters():
        if key.endswith(("proj",) if "openai" in name else ("proj", "proj.weight")):
            assert isinstance(weight, ScaledTensor) and weight.scaling in name, key
            assert weight.weight_only == ("int8" not in name or "packed" in name), key
    model.save_pretrained(tmp_path / "own")
    assert_as_exported(torch_fp8.load(tmp_path / "own", real_device), name)
    if "openai" in name:
        with pytest.raises(ValueError, match=r"cannot hold \S*experts.* Use save_pretrained"):
            torch_fp8.save(model, tmp_path)
    else:
        torch_fp8.save(model, tmp_path)
        assert_as_exported(torch_fp8.load(tmp_path, real_device), name)


@each_export
def test_the_tuner_derives_the_problems_that_the_model_runs(name):
    model = torch_fp8.load(NARROW / name, "cpu", dtype="bfloat16")
    seen = {call.problem for call in observe(lambda: model(TOKENS[:1] % 32))}
    config = hugging_face.read_config(NARROW / name)
    assert set(model_shapes.derive(config, Problem(1, 2, 16), [24], served=True)) == seen


@each_scaling
def test_compressed_tensors_reads_the_experts_that_save_writes(tmp_path, recwarn, scaling):
    model = torch_fp8.quantize_model(small("mixtral"), scaling)
    torch_fp8.save(model, tmp_path)
    assert any("transformers misreads" in str(x.message) for x in recwarn) == (scaling != "mxfp4")
    config = hugging_face.read_config(tmp_path).quantization_config
    (scheme,) = QuantizationConfig.model_validate(config).config_groups.values()
    prefix = "model.layers.0.block_sparse_moe.experts.1.w3."
    stored = load_file(tmp_path / "model.safetensors")
    parts = {key.removeprefix(prefix): x for key, x in stored.items() if key.startswith(prefix)}
    theirs = BaseCompressor.get_value_from_registry(config["format"]).decompress(parts, scheme)
    up = model.model.layers[0].mlp.experts.gate_up_proj[1].chunk(2)[1]
    torch.testing.assert_close(theirs["weight"].float(), up + 0, rtol=BF16_TWICE, atol=0)


@pytest.mark.parametrize(
    ("scaling", "weight_only"), [("int8", False), *((s, True) for s in SCALINGS)]
)
def test_transformers_reads_what_save_writes(tmp_path, scaling, weight_only):
    """A K of 320 gives int4 a short last group, which that format lacks."""
    model = small("llama", dtype=torch.bfloat16, intermediate_size=320)
    torch_fp8.save(torch_fp8.quantize_model(model, scaling, weight_only), tmp_path)
    assert_near(logits(torch_fp8.load(tmp_path, "cpu")), logits(model), 1e-2)
    options = CompressedTensorsConfig(run_compressed=False)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=options)
    for key, weight in model.named_parameters():
        torch.testing.assert_close(theirs.get_parameter(key), weight + 0, rtol=BF16_TWICE, atol=0)


ATTENTION = "model.layers.0.self_attn."


@pytest.mark.parametrize("size", [0, 0.02, 30])
def test_layers_that_a_server_joins_are_saved_with_one_global_scale(tmp_path, recwarn, size):
    model = small("qwen2_moe")
    layer = model.model.layers[0]
    layer.self_attn.k_proj.weight.data *= size
    layer.mlp.shared_expert.up_proj.weight.data *= size
    torch_fp8.quantize_model(model, "nvfp4")
    layer.self_attn.v_proj.weight.mul_(3)  # As merging an adapter may do.
    torch_fp8.save(model, tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    for prefix, parts in [
        (ATTENTION, "qkv"),
        ("model.layers.0.mlp.shared_expert.", ("gate", "up")),
        ("model.layers.0.mlp.experts.1.", ("gate", "up")),
    ]:
        assert len({float(stored[f"{prefix}{x}_proj.weight_global_scale"]) for x in parts}) == 1
    assert not any("vLLM" in str(each.message) for each in recwarn)
    for key, weight in torch_fp8.load(tmp_path, "cpu").named_parameters():
        assert torch.equal(weight + 0, model.get_parameter(key) + 0), key


@pytest.mark.parametrize("factor", [1.5, 2.0**-20])
def test_save_warns_of_global_scales_that_cannot_be_shared(tmp_path, factor):
    model = torch_fp8.quantize_model(small("llama"), "nvfp4")
    (weight := model.get_parameter(ATTENTION + "k_proj.weight")).global_scale *= factor
    with pytest.warns(UserWarning, match="q_proj and .*k_proj cannot share .* vLLM would misread"):
        torch_fp8.save(model, tmp_path)
    loaded = torch_fp8.load(tmp_path, "cpu").get_parameter(ATTENTION + "k_proj.weight")
    torch.testing.assert_close(loaded + 0, weight + 0, rtol=2**-22, atol=0)


def test_gpt_oss_may_have_experts_that_are_not_square(tmp_path):
    model = small("gpt_oss", intermediate_size=128)  # Only gate_up_proj is square then.
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path)
    state = model.state_dict()
    for key in [key for key in state if key.endswith("_proj")]:
        weight = state.pop(key)
        data, scale = torch_fp8.quantize(weight.mT, scaling="mxfp4")
        blocks, scales = data.view(torch.uint8).unflatten(-1, (-1, 16)), scale.view(torch.uint8)
        state |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    save_file(state, tmp_path / "model.safetensors")
    assert_near(logits(torch_fp8.load(tmp_path, "cpu")), logits(model), KERNEL_ERROR)


def test_save_refuses_mxfp4_with_half_a_group(tmp_path):
    model = torch_fp8.quantize_model(small("llama", intermediate_size=48), "mxfp4")
    with pytest.raises(ValueError, match="down_proj: its 48 input features"):
        torch_fp8.save(model, tmp_path)


WEIGHTS, INPUTS = (f"config_groups.group_0.{side}." for side in ("weights", "input_activations"))


def setting(path, value):
    def change(fields):
        *parents, last = ["quantization_config", *path.split(".")]
        for parent in parents:
            fields = fields[parent]
        fields[last] = value

    return change


@pytest.mark.parametrize(
    ("name", "field", "value", "cause"),
    [
        ("gptq_int4", "desc_act", True, "activation reordering"),
        ("gptq_int4", "bits", 8, "bits 8"),
        ("gptq_int4", "group_size", 48, "group_size of 48"),
        ("gptq_int4", "group_size", 16, "group_size of 16 needs"),
        ("gptq_int4", "checkpoint_format", "marlin", "checkpoint_format marlin"),
        ("gptq_int4", "dynamic", {"+:.*up_proj": {"bits": 8}}, "dynamic"),
        ("gptq_int4", "sym", True, "zero points other than 8"),
        ("awq_int4", "version", "gemv", "version gemv"),
        ("awq_int4", "pack_method", "order", "pack_method order"),
        ("awq_int4", "bits", 3, "bits 3"),
        ("awq_int4", "zero_point", False, "zero_point False"),
        ("llmcompressor_int4", WEIGHTS + "actorder", "group", "activation reordering"),
        ("llmcompressor_int4", "config_groups.group_0.targets", ["re:*"], r"targets '\*'"),
        ("llmcompressor_int4", WEIGHTS + "num_bits", 3, "3-bit int weights"),
        ("llmcompressor_int4", WEIGHTS + "group_size", 40, "group_size of 40"),
        ("llmcompressor_int4", WEIGHTS + "symmetric", False, "weight_zero_point' is missing"),
        ("llmcompressor_int8", WEIGHTS + "symmetric", False, "asymmetric 8-bit int weights"),
        ("llmcompressor_int8", INPUTS + "symmetric", False, "asymmetric 8-bit int inputs"),
        ("llmcompressor_int8", INPUTS + "type", "float", "8-bit float inputs"),
        ("llmcompressor_int8", WEIGHTS + "strategy", "group", "weights scaled by group"),
        ("llmcompressor_mxfp4", WEIGHTS + "group_size", 64, "4-bit float weights scaled by group"),
        ("modelopt_nvfp4", "quant_algo", "NVFP4_AWQ", "NVFP4_AWQ"),
        ("quark_mxfp4", "global_quant_config.weight.group_size", 16, "per_group of 16"),
        ("quark_int8", "global_quant_config.weight.dtype", "uint4", "uint4 weights"),
        ("quark_int8", "global_quant_config.input_tensors.symmetric", False, "asymmetric int8"),
    ],
)
def test_a_variant_that_cannot_run_is_refused_by_name(tmp_path, name, field, value, cause):
    with pytest.raises(ValueError, match=cause):
        torch_fp8.load(edited(f"narrow/{name}", tmp_path, setting(field, value)), "cpu")


UP = "model.layers.0.mlp.up_proj."


@pytest.mark.parametrize(
    ("name", "key", "change", "cause"),
    [
        ("gptq_int4", "g_idx", lambda x: x.flip(0), "g_idx asks for activation reordering"),
        ("gptq_int4", "qzeros", lambda x: x | 15, "qzeros holds 15"),
        ("gptq_int4", "scales", lambda x: x / 0, "NaN or infinity"),
        ("gptq_int4", "bias", lambda x: x + 1, "up_proj.bias"),
        ("llmcompressor_int4", "weight_g_idx", lambda _: torch.arange(64) % 2, "reordering"),
        ("llmcompressor_int4", "weight_shape", lambda x: x * 2, "weight_shape is"),
        ("llmcompressor_mxfp4", "weight_global_scale", lambda _: torch.ones(1), "global_scale"),
        ("llmcompressor_mxfp4", "weight_scale", torch.Tensor.float, "must be torch.uint8"),
        ("modelopt_nvfp4_a16", "pre_quant_scale", lambda _: torch.ones(64), "pre_quant_scale"),
        ("modelopt_nvfp4_a16", "weight_scale_2", None, "weight_scale_2' is missing"),
        ("quark_int8", "weight_scale", None, "weight_scale' is missing"),
        ("quark_int8", "weight_zero_point", lambda _: torch.ones(64), "zero_point is not zero"),
        ("quark_int8_static", "input_zero_point", lambda _: torch.ones(1), "point is not zero"),
    ],
)
def test_a_tensor_that_would_change_the_answer_is_refused(tmp_path, name, key, change, cause):
    def edit(state):
        old = state.pop(UP + key, None)
        state.update({UP + key: change(old)} if change else {})

    with pytest.raises(ValueError, match=cause):
        torch_fp8.load(edited(f"narrow/{name}", tmp_path, tensors=edit), "cpu")


@pytest.mark.parametrize("name", ["llmcompressor_int4", "modelopt_nvfp4_a16", "quark_int8"])
def test_an_embedding_is_refused_and_a_layer_that_the_model_lacks_is_reported(tmp_path, name):
    def with_a_copy(prefix):
        def edit(state):
            state.pop(f"{prefix}weight", None)
            state.update({k.replace(UP, prefix): x.clone() for k, x in state.items() if UP in k})

        return edited(f"narrow/{name}", tmp_path, tensors=edit)

    with pytest.raises(ValueError, match="embed_tokens"):
        torch_fp8.load(with_a_copy("model.embed_tokens."), "cpu")
    with pytest.warns(UserWarning, match="no place for mtp"):
        assert_as_exported(torch_fp8.load(with_a_copy("mtp.up_proj."), "cpu"), name)


def test_codes_that_have_no_scale_are_not_taken_for_an_embeddings_values(tmp_path):
    codes = {"model.embed_tokens.weight": torch.ones(32, 64, dtype=torch.int8)}
    folder = edited("narrow/quark_int8", tmp_path, tensors=lambda state: state.update(codes))
    with pytest.raises(ValueError, match=r"embed_tokens\.weight holds integers"):
        torch_fp8.load(folder, "cpu")


@pytest.mark.parametrize(
    ("name", "field", "value", "is_kept"),
    [
        ("modelopt_nvfp4_a16", "kv_cache_quant_algo", "FP8", True),
        ("modelopt_nvfp4_a16", "kv_cache_quant_algo", "NVFP4", False),
        ("modelopt_nvfp4_a16", "kv_cache_scheme", {"num_bits": 8, "type": "float"}, True),
        ("modelopt_nvfp4_a16", "kv_cache_scheme", {"num_bits": 4, "type": "float"}, False),
        ("quark_int8", "kv_cache_quant_config", {"*": {"output_tensors": {"dtype": "fp4"}}}, False),
    ],
)
def test_only_an_fp8_caches_scales_are_kept(tmp_path, name, field, value, is_kept):
    scales = {f"{ATTENTION}{x}_proj.{x}_scale": torch.tensor(1e-3) for x in "kv"}
    edited(f"narrow/{name}", tmp_path, setting(field, value), lambda state: state.update(scales))
    model = torch_fp8.load(tmp_path, "cpu")
    assert bool(scales_by_layer(model)) == is_kept
    torch_fp8.save(model, tmp_path)
    assert (ATTENTION + "k_scale" in load_file(tmp_path / "model.safetensors")) == is_kept


def test_zero_points_that_have_a_word_each_are_not_read_as_packed(tmp_path):
    def edit(state):
        key = ATTENTION + "q_proj.weight_zero_point"
        state[key] = state[key].repeat(8, 1) & 15

    folder = edited("narrow/llmcompressor_int4_zero_points", tmp_path, tensors=edit)
    with pytest.raises(ValueError, match=r"weight_zero_point is .* but the config needs"):
        torch_fp8.load(folder, "cpu")


def test_load_warns_that_one_wide_expert_makes_its_stack_wide(tmp_path):
    model = torch_fp8.quantize_model(small("mixtral"), "int4")
    torch_fp8.save(model, tmp_path)
    down = model.model.layers[0].mlp.experts.down_proj.dequantize()
    prefix = "model.layers.0.block_sparse_moe.experts.1.w2."
    state = load_file(file := tmp_path / "model.safetensors")
    state = {key: x for key, x in state.items() if not key.startswith(prefix)}
    save_file(state | {f"{prefix}weight": down[1]}, file)
    with pytest.warns(UserWarning, match=r"experts\.down_proj had to be dequantised"):
        loaded = torch_fp8.load(tmp_path, "cpu")
    assert torch.equal(loaded.model.layers[0].mlp.experts.down_proj, down)


def test_symmetric_gptq_has_zero_points_of_8(tmp_path):
    def with_eights(state):
        for key in [key for key in state if key.endswith("qzeros")]:
            state[key] = torch.full_like(state[key], 0x77777777)

    folder = edited("narrow/gptq_int4", tmp_path, setting("sym", True), with_eights)
    stored = load_file(folder / "model.safetensors")
    first_column = ((stored[UP + "qweight"][0] & 15) - 8) * stored[UP + "scales"][0].float()
    weight = torch_fp8.load(folder, "cpu").get_parameter(UP + "weight")
    assert torch.equal(weight.dequantize()[:, 0], first_column)


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_gptqs_experts_may_have_biases_only_of_zeros(tmp_path, family):
    model = small(family)
    model.config.quantization_config = {"quant_method": "gptq", "group_size": -1, "sym": True}
    model.save_pretrained(tmp_path)
    state = load_file(file := tmp_path / "model.safetensors")
    for layer in [key.removesuffix("weight") for key in state if ".experts." in key]:
        n, k = state.pop(f"{layer}weight").shape
        state |= {
            f"{layer}qweight": torch.full((k // 8, n), 0x55555555, dtype=torch.int32),
            f"{layer}qzeros": torch.full((1, n // 8), 0x77777777, dtype=torch.int32),
            f"{layer}scales": torch.full((1, n), 0.25, dtype=torch.float16),
            f"{layer}bias": torch.zeros(n, dtype=torch.float16),
        }
    save_file(state, file)
    experts = torch_fp8.load(tmp_path, "cpu").model.layers[0].mlp.experts
    for weight in (experts.gate_up_proj, experts.down_proj):
        assert (weight.dequantize() == (5 - 8) * 0.25).all()
    state[f"{layer}bias"] += 1
    save_file(state, file)
    with pytest.raises(ValueError, match=r"experts\S*bias, which cannot be applied"):
        torch_fp8.load(tmp_path, "cpu")


def test_gptqs_second_format_has_the_zero_points_themselves(tmp_path):
    def without_the_offset(state):
        state.update({key: x + 0x11111111 for key, x in state.items() if key.endswith("qzeros")})

    config = setting("checkpoint_format", "gptq_v2")
    folder = edited("narrow/gptq_int4", tmp_path, config, without_the_offset)
    assert_as_exported(torch_fp8.load(folder, "cpu"), "gptq_int4")


@pytest.mark.parametrize("name", ["awq_int4", "llmcompressor_nvfp4", "openai_mxfp4"])
def test_fp8config_refuses_a_quantised_checkpoint(tmp_path, name):
    edited(f"narrow/{name}", tmp_path, lambda fields: fields.pop("quantization_config"))
    with pytest.raises(ValueError, match="already quantised"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=Fp8Config("int4"))
