"""Finds the layers whose weight a model's own code reads, instead of only calling them.

Such code would take bare FP8 codes for values. It is found in the bytecode of the modules' methods,
and a doubtful case counts as a read.
"""

import dis
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FunctionType

from torch.nn import Module, ModuleDict, ModuleList, Sequential

from torch_fp8.nn import conv

_ANY = "*"  # A layer that is reached through a variable or an index.
_FIRST = "parameters()"
_TESTED = "isinstance()"  # Convolutions, whose converted forms are no subclasses of torch's.
_CONVOLUTIONS = {"Conv1d", "Conv2d", "Conv3d"}
_SETUP = re.compile(r"(^|_)(init|initialize|reset|tie|resize|prune)(_|$)|^set_|^fuse_projections$")
_HARMLESS = ("device", "is_cuda", "shape", "size")
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


def _reads_in(code: CodeType, owner: FunctionType, seen: set[CodeType]) -> Iterator[str]:
    if code in seen:
        return
    seen.add(code)
    if "isinstance" in code.co_names and not _CONVOLUTIONS.isdisjoint(code.co_names):
        yield _TESTED
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "LOAD_GLOBAL":
            called = owner.__globals__.get(step.argval)
            if isinstance(called, FunctionType) and called.__module__ == owner.__module__:
                yield from _reads_of(called, seen)
        elif step.opname in _ATTRIBUTE and step.argval == "parameters":
            yield _FIRST
        elif step.opname in _ATTRIBUTE and step.argval == "weight":
            if after.opname in _ATTRIBUTE and after.argval in _HARMLESS:
                continue
            if before.opname in _ATTRIBUTE:
                yield before.argval
            elif before.argval != "self":
                yield _ANY
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _reads_in(inner, owner, seen)


def _reads_of(function: FunctionType, seen: set[CodeType]) -> Iterator[str]:
    if isinstance(function := inspect.unwrap(function), FunctionType):
        yield from _reads_in(function.__code__, function, seen)


@functools.cache
def _reads(kind: type) -> frozenset[str]:
    """The attributes whose `.weight` the class reads. A base class with no forward pass of its own
    is a framework's, and handles weights only to load or resize them."""
    seen: set[CodeType] = set()
    return frozenset(
        name
        for base in kind.__mro__
        if base is kind or vars(base).keys() & {"forward", "__call__"}
        if not base.__module__.startswith(("torch.", "torch_fp8."))
        for key, member in vars(base).items()
        if isinstance(method := getattr(member, "fget", member), FunctionType)
        and not _SETUP.search(key)
        for name in _reads_of(method, seen)
    )


def _own_layers(module: Module) -> Iterator[Module]:
    for child in module.children():
        yield child
        if isinstance(child, ModuleList | ModuleDict | Sequential):
            yield from _own_layers(child)


def read_by_others(model: Module) -> set[Module]:
    found: set[Module] = set()
    for module in model.modules():
        # diffusers' attention layers leave their forward pass to a processor.
        kinds: list[type] = [type(module), type(getattr(module, "processor", None))]
        reads = _reads(kinds[0]) | _reads(kinds[1])
        if _ANY in reads:
            found.update(_own_layers(module))
        if _TESTED in reads:
            found.update(each for each in _own_layers(module) if type(each) in conv.KINDS)
        if reads:
            named = module.named_modules(remove_duplicate=False)
            found.update(each for name, each in named if name.rpartition(".")[2] in reads)
        # Hugging Face's models report the type of their first parameter as their own.
        if _FIRST in reads or isinstance(getattr(type(module), "dtype", None), property):
            first = next((name for name, _ in module.named_parameters()), "")
            found.add(module.get_submodule(first.rpartition(".")[0]))
    return found
