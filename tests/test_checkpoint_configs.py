"""A checkpoint's JSON, damaged or typed by hand, is read as it was meant or refused by name."""

import copy
import json
import math
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from models import tiny
from processes import ROOT
from safetensors.torch import save_file
from test_checkpoints import BLOCKS, FORMATS, comfyui_state, write
from test_file_readers import with_one_value_changed

import torch_fp8
from torch_fp8.checkpoints import hugging_face, schemes

EXPORTS = ROOT / "tests/data/exports"
WRITTEN = {
    "fp8 static": FORMATS["fp8 static"][0],
    "fp8 blocks": BLOCKS | {"modules_to_not_convert": ["lm_head"]},
    "fbgemm": {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
    "own": {"quant_method": "torch_fp8", "scaling": "row", "weight_only": False},
}
EXPORTED = [
    "llmcompressor_llama_cache",
    "modelopt_llama_rows",
    "quark_llama_cache",
    *(f"narrow/{name}" for name in ("awq_int4", "gptq_int4", "quark_int8_static")),
    *(f"narrow/llmcompressor_{name}" for name in ("int4_zero_points", "int8")),
]


@pytest.fixture(params=[*WRITTEN, *EXPORTED])
def config(request):
    if request.param in WRITTEN:
        return WRITTEN[request.param]
    return hugging_face.read_config(EXPORTS / request.param).quantization_config


def meaning_of(quantization):
    config = SimpleNamespace(quantization_config=quantization or {"quant_method": None})
    scheme_of, described = schemes.read(config), schemes.described(config)
    layers = [
        (scheme_of(name, "Linear"), schemes.is_left_wide(described, name))
        for name in ("lm_head", "model.layers.0.self_attn.k_proj")
    ]
    return described["quant_method"], layers, bool(schemes.cache_scheme(described))


def retyped(fields):
    """With one value as a person might type it. The names of layers keep their case."""
    for key, value in fields.items():
        others = []
        if isinstance(value, dict):
            others = retyped(value)
        elif isinstance(value, list):
            others = value if len(value) == 1 else []
        elif isinstance(value, str):
            others = [value.swapcase()]
        elif value is not None:
            others = [json.dumps(value), float(value)]
        for other in others:
            yield copy.copy(fields) | {key: other}


def test_another_spelling_means_the_same_or_is_refused(config):
    expected, outcomes = meaning_of(config), Counter()
    for changed in retyped(config):
        try:
            assert meaning_of(changed) == expected, changed
            outcomes["same"] += 1
        except ValueError:
            outcomes["refused"] += 1
    assert outcomes["same"] > 0


def test_any_value_is_read_or_refused(config):
    refused = 0
    for changed in with_one_value_changed(config):
        try:
            meaning_of(changed)
        except ValueError as error:
            assert "checkpoint" in str(error) or "scaling" in str(error), changed
            refused += 1
    assert refused > 0


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("own", "weight_only", "false"),
        ("own", "weights_only", True),
        ("own", "scaling", "rows"),
        ("fp8 static", "activation_scheme", "statc"),
        ("fp8 blocks", "modules_to_not_convert", [1]),
        *(("fbgemm", "activation_scale_ub", value) for value in ("1200", -1, math.nan)),
    ],
)
def test_the_error_names_the_field(name, field, value):
    with pytest.raises(ValueError, match=field):
        meaning_of(WRITTEN[name] | {field: value})


@pytest.mark.parametrize("field", ["bits", "group_size"])
def test_a_number_in_quotes_is_not_called_unsupported(field):
    with pytest.raises(ValueError, match=f"{field} '4', but it must be a number"):
        meaning_of({"quant_method": "gptq", field: "4"})


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "model.safetensors.index.json"]
)
def test_a_file_that_is_not_json_is_named_with_its_line(tmp_path, name):
    write(tmp_path, tiny("llama"), "DeepSeek", shards=2)
    (tmp_path / name).write_text('{\n"a": 1,\n"b"}')
    with pytest.raises(ValueError, match=f"{name}.* line 3"):
        torch_fp8.load(tmp_path, "cpu")


@pytest.mark.parametrize("text", ["{", "[]", '{"layers": ["0"]}', '{"layers": {"0": "fp8"}}'])
def test_comfyuis_damaged_description_names_its_file(tmp_path, text):
    module = torch.nn.Sequential(torch.nn.Linear(32, 16))
    path = tmp_path / "flux.safetensors"
    save_file(comfyui_state(module), path, {"_quantization_metadata": text})
    with pytest.raises(ValueError, match=r"flux\.safetensors"):
        torch_fp8.load_into(module, path)
