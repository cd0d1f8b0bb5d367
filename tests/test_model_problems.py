"""The tuner must store its entries under the keys that a model's calls look up."""

from collections import Counter
from functools import partial

import pytest
import torch
import transformers
from models import TOKENS, tiny
from test_checkpoints import FORMATS, write
from test_exports import EXPORTS
from test_workloads import listed

import torch_fp8
from torch_fp8 import ScaledTensor, nn
from torch_fp8.checkpoints import hugging_face
from torch_fp8.recipes import WEIGHT_LAYOUTS
from torch_fp8.tuning import model_shapes, recording, workloads
from torch_fp8.tuning.canonical import canonical
from torch_fp8.tuning.problem import Problem
from torch_fp8.tuning.steering import observe

BF16 = torch.bfloat16
ROWS = (1, 16)
TEMPLATE = Problem(1, 2, 32)
EXPORTED = sorted(
    str(config.parent.relative_to(EXPORTS))
    for config in EXPORTS.rglob("config.json")
    if "rotation" not in config.parent.name  # `load` refuses it.
)
SCHEMES = [(scaling, False) for scaling in WEIGHT_LAYOUTS] + [
    (scaling, True) for scaling in ("tensor", "row", "block", "mx", "int8")
]
each_family = pytest.mark.parametrize("family", ["llama", "mixtral"])


@pytest.fixture
def recorded(tmp_path):
    def record(model):
        with torch.no_grad(), torch_fp8.record(path := tmp_path / "calls.json"):
            for m in ROWS:
                model(TOKENS[:1, :m] % 32)
        calls = recording.read(path)
        assert calls
        return calls

    return record


def assert_derived_as_loaded(folder, recorded):
    derived = model_shapes.derive(hugging_face.read_config(folder), TEMPLATE, ROWS, served=True)
    assert derived == recorded(torch_fp8.load(folder, "cpu", dtype=BF16))
    assert list(map(canonical, derived)) == list(derived)


@pytest.mark.parametrize("name", EXPORTED)
def test_an_export(name, recorded):
    assert_derived_as_loaded(EXPORTS / name, recorded)


@each_family
@pytest.mark.parametrize("name", FORMATS)
def test_a_format(tmp_path, recorded, family, name):
    write(tmp_path, tiny(family), name)
    assert_derived_as_loaded(tmp_path, recorded)


@each_family
def test_one_scale_for_a_weight_and_one_for_each_token(tmp_path, recorded, monkeypatch, family):
    _, *stored, _ = FORMATS["fp8 static"]
    monkeypatch.setitem(FORMATS, "fp8 dynamic", ({"quant_method": "fp8"}, *stored, "row"))
    write(tmp_path, tiny(family), "fp8 dynamic")
    assert_derived_as_loaded(tmp_path, recorded)


@pytest.mark.parametrize("width", [128, 192, 576])
def test_experts_of_one_block_or_that_end_inside_one(tmp_path, recorded, width):
    write(tmp_path, tiny("qwen2_moe", moe_intermediate_size=width), "DeepSeek")
    assert_derived_as_loaded(tmp_path, recorded)


@pytest.mark.filterwarnings("ignore:.*transformers misreads")
@pytest.mark.parametrize(("scaling", "weight_only"), SCHEMES)
@pytest.mark.parametrize(
    ("family", "own"), [("mixtral", False), ("mixtral", True), ("gpt_oss", True)]
)
def test_a_saved_model(tmp_path, recorded, family, own, scaling, weight_only):
    model = torch_fp8.quantize_model(tiny(family, BF16), scaling, weight_only, verbose=False)
    model.save_pretrained(tmp_path) if own else torch_fp8.save(model, tmp_path)
    assert_derived_as_loaded(tmp_path, recorded)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize(
    ("scaling", "weight_only", "fields"),
    [
        *((scaling, False, {"scaling": scaling}) for scaling in ("tensor", "row", "block", "mx")),
        ("block", True, {"a": "bf16", "scaling": "block"}),
        ("int8", False, {"a": "int8", "b": "int8"}),
        ("nvfp4", True, {"a": "bf16", "b": "e2m1"}),
        ("mxfp4", True, {"a": "bf16", "b": "e2m1", "scaling": "tensor"}),
        ("int4", True, {"a": "bf16", "b": "int4", "scaling": "tensor"}),
    ],
)
def test_a_wide_model_and_options(recorded, family, scaling, weight_only, fields):
    model = tiny(family, BF16)
    derived = model_shapes.derive(model.config, TEMPLATE._replace(**fields), ROWS)
    torch_fp8.quantize_model(model, scaling, weight_only, verbose=False)
    assert Counter(map(canonical, derived.elements())) == recorded(model)


@pytest.mark.parametrize(
    ("options", "up", "down"),
    [
        (
            "--dtype e4m3fnuz",
            "e4m3fnuz*e4m3fnuz->e4m3fnuz row groups=4 gated out_scaling=1x128",
            "e4m3fnuz*e4m3fnuz->bf16 block groups=4",
        ),
        (
            "--dtype fp16",
            "fp16*fp16->fp16 tensor groups=4 gated",
            "fp16*fp16->fp16 tensor groups=4",
        ),
        (
            "--dtype e2m1 --input-dtype e4m3fn --scaling mx",
            "e4m3fn*e2m1->e4m3fn mx groups=4 gated out_scaling=mx",
            "e4m3fn*e2m1->bf16 mx groups=4",
        ),
        ("--dtype e2m1 --input-dtype e2m1", *["e2m1*e2m1->bf16 mx groups=4"] * 2),
    ],
)
def test_experts_have_types_that_no_layer_on_a_cpu_has(tmp_path, capsys, options, up, down):
    tiny("mixtral", BF16).config.save_pretrained(tmp_path)
    lines = listed(capsys, "--model", tmp_path, "--batch-sizes", 8, *options.split())
    assert {line for line in lines if "groups" in line} == {
        f"16x768x256 {up}",
        f"16x256x384 {down}",
    }


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("scaling", "options"), [("row", ""), ("int4", "--dtype int4")])
def test_the_command_takes_the_models_type(tmp_path, capsys, recorded, dtype, scaling, options):
    def found(folder, *more):
        return set(listed(capsys, "--model", tmp_path / folder, "--batch-sizes", "1,16", *more))

    (model := tiny("llama", dtype)).config.save_pretrained(tmp_path / "wide")
    torch_fp8.save(torch_fp8.quantize_model(model, scaling, verbose=False), tmp_path / "saved")
    expected = set(map(str, recorded(torch_fp8.load(tmp_path / "saved", "cpu"))))
    assert found("saved") == found("wide", *options.split()) == expected
    assert all("->bf16" in line for line in found("saved", "--out-dtype", "bf16"))


def test_a_multimodal_model_may_have_its_scheme_in_its_texts_config():
    text = tiny("llama").config
    text.quantization_config = FORMATS["DeepSeek"][0]
    config = transformers.LlavaConfig(text_config=text, vision_config={"num_hidden_layers": 1})
    derived = model_shapes.derive(config, TEMPLATE, [16], served=True)
    assert Problem(16, 384, 256, scaling="block") in derived


def test_a_layers_kind_may_depend_on_its_rows():
    frozen = ScaledTensor.from_float(torch.ones(64, 256), "tensor").frozen
    layer = nn.Linear.from_quantized(frozen._replace(input_scaling="row"), None, "tensor")
    plain = torch.nn.Linear(256, 64, bias=False, dtype=BF16)
    weight = ScaledTensor.from_quantized(layer.frozen, "tensor", BF16)
    plain.weight = torch.nn.Parameter(weight, requires_grad=False)
    for each in (layer, plain):
        seen = [observe(partial(each, torch.ones(m, 256, dtype=BF16)))[0].problem for m in ROWS]
        assert [problem.scaling for problem in seen] == ["tensor", "row"]
        assert workloads.of_model(each, ROWS, BF16) == Counter(seen)
    with pytest.raises(ValueError, match="meta device"):
        workloads.of_model(plain.to("meta"), ROWS, BF16)


def test_an_offloaded_layer_has_its_problems():
    layer = nn.Linear(256, 64, scaling="block")
    expected = workloads.of_model(layer, ROWS, BF16)
    assert workloads.of_model(layer.to("meta"), ROWS, BF16) == expected
