"""What version 0.1 offered still works. `data/version_1` holds its interface and files as it wrote
them, and is never regenerated. Its databases, recordings and checkpoints are tested with the rest
of their kinds."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from processes import ROOT

from torch_fp8 import _C, devices, formats, libraries
from torch_fp8.bench import report
from torch_fp8.tuning import database
from torch_fp8.tuning.problem import Problem

RELEASED = Path(__file__).parent / "data/version_1"
PROJECT = (ROOT / "pyproject.toml").read_text()


def each_line_of(name):
    lines = (RELEASED / name).read_text().splitlines()
    return pytest.mark.parametrize("line", lines, ids=lambda line: line.partition("(")[0])


def described(argument):
    writes = bool(argument.alias_info and argument.alias_info.is_write)
    return argument.name, argument.has_default_value(), argument.default_value, writes


@each_line_of("schemas.txt")
def test_an_operator_takes_and_returns_what_it_did(line):
    old = torch._C.parse_schema(line)
    packet = getattr(torch.ops.fp8, old.name.removeprefix("fp8::"))
    new = getattr(packet, old.overload_name or "default")._schema
    assert len(new.arguments) >= len(old.arguments)
    for was, now in zip(old.arguments, new.arguments, strict=False):
        assert described(now) == described(was)
        assert was.type.isSubtypeOf(now.type) and not now.kwarg_only
    assert all(added.has_default_value() for added in new.arguments[len(old.arguments) :])
    assert [each.type for each in new.returns] == [each.type for each in old.returns]


def signatures(line):
    """The released signature, and the present one."""
    name, _, parameters = line.partition("(")
    released = eval(f"lambda {parameters.removesuffix(')')}: None", {"torch": torch})
    return inspect.signature(released), inspect.signature(pkgutil.resolve_name(name))


@each_line_of("signatures.txt")
def test_a_call_binds_by_position_by_name_and_with_the_least(line):
    old, new = signatures(line)

    def of_kind(*kinds):
        return [name for name, each in old.parameters.items() if each.kind.name in kinds]

    positional, named = of_kind("POSITIONAL_OR_KEYWORD"), of_kind("KEYWORD_ONLY")
    required = [n for n in positional + named if old.parameters[n].default is old.empty]
    for by_position, by_name in [(positional, named), ([], positional + named), ([], required)]:
        bound = new.bind(*by_position, **{name: name for name in by_name})
        assert bound.arguments == {name: name for name in by_position + by_name}
    if of_kind("VAR_POSITIONAL", "VAR_KEYWORD"):  # Only explain, which passes on gemm's arguments.
        new.bind("a", "b", bias="bias")


@each_line_of("signatures.txt")
def test_defaults_are_the_same(line):
    old, new = signatures(line)
    defaults = {name: p.default for name, p in old.parameters.items() if p.default is not p.empty}
    assert {name: new.parameters[name].default for name in defaults} == defaults


def test_every_command_takes_its_flags():
    scripts = dict(re.findall(r'^(torch_fp8-\w+) = "(.*):main"', PROJECT, re.MULTILINE))
    for line in (RELEASED / "commands.txt").read_text().splitlines():
        command, *arguments = line.split()
        parser = pkgutil.resolve_name(f"{scripts[command]}:make_parser")()
        parser.allow_abbrev = False  # Or a longer flag would stand in for one that was removed.
        assert parser.parse_known_intermixed_args(arguments)[1] == [], line


@pytest.mark.parametrize(
    "name", ["tensor", "row", "block", "mx", "weight_only", "training", "grouped", "convolution"]
)
def test_a_pickled_layer_gives_what_it_gave(name):
    layer, inputs, expected = torch.load(RELEASED / "layers.pt", weights_only=False)[name]
    # CPUs differ in the order of their additions, and a layer may round its result to bf16.
    torch.testing.assert_close(layer(*inputs), expected, rtol=2**-7, atol=1e-4)


def test_a_benchmarks_results_can_be_compared_with():
    assert report.read_times(RELEASED / "bench.json") == ("an example", {Problem(16, 64, 256): 3.5})


def test_the_tables_of_scalings_hold_what_they_did():
    assert formats.BLOCKS == {"1x128": (1, 128), "128x128": (128, 128), "mx": (1, 32)}
    assert formats.LAYER_SCALINGS == {
        "tensor": ("tensor", "tensor"),
        "row": ("row", "row"),
        "block": ("1x128", "128x128"),
        "mx": ("mx", "mx"),
    }


@pytest.mark.parametrize("target", libraries.gpu_targets())
def test_every_kernel_that_a_released_or_shipped_database_names_is_still_built(target):
    """A name gives a kernel's stages, for one, so a change to its shared memory can rename it."""
    released = [line.split() for line in (RELEASED / "kernels.txt").read_text().splitlines()]
    if target.startswith("gfx"):
        names = {kernel.name for kernel in devices.absent_amd_target(target).kernels}
    else:
        described = _C.describe_target(str(libraries.path_of("nvidia")), target)
        names = {kernel["name"] for kernel in described["kernels"]}
    assert {name for each, name in released if each == target} <= names
    shipped = database.read(database.SHIPPED / f"{target}.json")
    assert {entry.config.kernel for entry in shipped} <= names
