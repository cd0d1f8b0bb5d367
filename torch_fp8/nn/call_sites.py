"""Finds, in a function's bytecode, calls of layers that are sure to see the same input.

Nothing on a tensor shows every write to it: inference tensors have no version counter, and `.data`,
NumPy and custom kernels bypass the counter. So the proof is that no code which could write runs
between the calls. Any instruction that is not known here ends the proof.
"""

import dis
import re
from types import CodeType
from typing import NamedTuple

_WITHOUT_EFFECT = ("EXTENDED_ARG", "KW_NAMES", "NOP", "PRECALL", "PUSH_NULL")
_CONSTANTS = ("LOAD_CONST", "LOAD_GLOBAL", "LOAD_SMALL_INT")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CALLS = ("CALL", "CALL_FUNCTION", "CALL_METHOD")
_ARITHMETIC = ("+", "-", "*", "/", "//")
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))

# These read their arguments, and the others get only what the last layer returned.
_TENSOR_METHODS = ("view", "reshape", "transpose", "permute", "unflatten", "contiguous")
_POINTWISE = re.compile(r"(^|_)(act|activation|norm|layernorm|[sg][ie]lu|relu)(_fn|_function)?$")


class _Value(NamedTuple):
    """What is known of an entry of the interpreter's stack."""

    name: str = ""  # Of the variable, the global or the attribute that it was read from.
    is_variable: bool = False
    origin: int | None = None  # The call from whose result it was computed.


class _Reader:
    def __init__(self) -> None:
        self.followers: dict[int, int | None] = {}
        self.forget()

    def forget(self) -> None:
        self.stack: list[_Value] = []
        self.origins: dict[str, int | None] = {}
        self.last, self.last_input = -1, ""  # The latest call with one variable, and that.

    def pop(self, count: int) -> list[_Value]:
        return [self.stack.pop() if self.stack else _Value() for _ in range(count)][::-1]

    def call(self, offset: int, callee: _Value, arguments: list[_Value]) -> None:
        is_on_result = bool(arguments) and all(each.origin == self.last for each in arguments)
        is_method = callee.origin == self.last and callee.name in _TENSOR_METHODS
        if not is_method and not (is_on_result and _POINTWISE.search(callee.name)):
            if len(arguments) != 1 or not arguments[0].is_variable:
                return self.forget()
            if arguments[0].name == self.last_input:
                self.followers[self.last], self.followers[offset] = offset, None
            self.last, self.last_input = offset, arguments[0].name
        self.stack.append(_Value(origin=self.last))

    def read(self, step: dis.Instruction) -> None:
        name, argument = step.opname, step.argval
        if name.startswith("LOAD_FAST") or name == "LOAD_DEREF":
            variables = argument if isinstance(argument, tuple) else [argument]
            self.stack += [_Value(each, True, self.origins.get(each)) for each in variables]
        elif name == "STORE_FAST" and argument != self.last_input:
            self.origins[argument] = self.pop(1)[0].origin
        elif name in _CONSTANTS:
            self.stack.append(_Value(argument if name == "LOAD_GLOBAL" else ""))
        elif name in _ATTRIBUTES:
            origin = self.pop(1)[0].origin
            self.stack.append(_Value(argument, origin=origin if argument in _TENSOR_METHODS else None))
        elif name == "BINARY_MULTIPLY" or (name == "BINARY_OP" and step.argrepr in _ARITHMETIC):
            is_on_result = any(each.origin == self.last for each in self.pop(2))
            self.stack.append(_Value(origin=self.last if is_on_result else None))
        elif name in _CALLS:
            callee, *arguments = self.pop(argument + 1)
            self.call(step.offset, callee, arguments)
        elif name == "CALL_FUNCTION_EX" and not step.arg:
            self.call(step.offset, self.pop(2)[0], [])
        elif name not in _WITHOUT_EFFECT:
            self.forget()


def followers(code: CodeType) -> dict[int, int | None]:
    """By their offsets, each call in a run on one variable, and the next call of that run.

    Between the two, the function only reshapes, normalises or activates the first one's result.
    Each runs at most once in a call of the function. Whether they call layers shows as they run.
    """
    steps, reader = list(dis.get_instructions(code)), _Reader()
    loops = [range(each.argval, each.offset + 1) for each in steps if each.opcode in _JUMPS]
    loops = [loop for loop in loops if loop]
    for step in steps:
        if step.is_jump_target or any(step.offset in loop for loop in loops):
            reader.forget()
        reader.read(step)
    return reader.followers
