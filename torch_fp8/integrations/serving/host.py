"""How a plugin enters a server: what the user asked for, the hooks, and the log."""

import functools
import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torch_fp8 import devices, importing

VARIABLE = "TORCH_FP8_SERVING"
MODES = ("auto", "all", "off")


class Unsupported(ValueError):
    """A layer has an option that our operators cannot honour. The message names it."""


class Host:
    """A server whose Python package is `package`."""

    def __init__(self, name: str, package: str) -> None:
        self.name, self.package = name, package
        self.mode = "off"
        self._is_entered = self._has_stepped_aside = False
        self._said: set[str] = set()
        # Under the host's own logger, so that the lines follow its format and level.
        self._logger = logging.getLogger(f"{package}.torch_fp8")

    def enter(self, hooks: Mapping[str, Callable[[ModuleType], None]]) -> None:
        """Has each hook called with its module, once the host itself has imported that.

        Importing a host's layers takes seconds and can initialise the GPU, after which the host
        could no longer fork its workers.
        """
        if self._is_entered:
            return
        self._is_entered = True
        mode = os.getenv(VARIABLE, "").strip().lower() or "auto"
        if mode not in MODES:
            self._logger.warning(
                f"torch_fp8 is off, because {VARIABLE} is {mode!r}. Use one of {', '.join(MODES)}."
            )
        elif mode != "off":
            with self.stepping_aside():
                if missing := [name for name in hooks if not importing.exists(name)]:
                    raise ImportError(f"there is no {missing[0]}")
                self.mode = mode
                for name, hook in hooks.items():
                    importing.after_import(name, functools.partial(self._call, hook, name))

    def _call(self, hook: Callable[[ModuleType], None], name: str) -> None:
        with self.stepping_aside():
            hook(sys.modules[name])

    @contextmanager
    def stepping_aside(self) -> Iterator[None]:
        """Whatever a release of the host has changed, it must not stop the server."""
        try:
            yield
        except Exception as error:
            if not self._has_stepped_aside:
                self._has_stepped_aside = True
                version = getattr(sys.modules.get(self.package), "__version__", "")
                detail = " ".join(str(error).split())
                self._logger.warning(
                    f"torch_fp8 steps aside where the hooks of {self.name} {version} differ from "
                    f"those that it knows: {detail}"
                )

    def wrap(self, original: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        """Replaces a function in each of the host's modules that has imported it."""
        replacement = wrapped(original, wrapper)
        for name, module in list(sys.modules.items()):
            is_hosts = name.partition(".")[0] == self.package
            if is_hosts and getattr(module, "__dict__", {}).get(original.__name__) is original:
                setattr(module, original.__name__, replacement)

    def say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._logger.info(f"torch_fp8 {line}")


def wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """`wrapper` takes the original before the call's own arguments."""

    @functools.wraps(original)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    return call


def parameters_of(function: Callable[..., Any]) -> list[str]:
    return [
        name
        for name, each in inspect.signature(function).parameters.items()
        if name != "self" and each.kind is not each.VAR_KEYWORD
    ]


def require_parameters(function: Callable[..., Any], known: Iterable[str]) -> None:
    """A parameter that we do not know could change the result."""
    if (names := parameters_of(function)) != list(known):
        raise TypeError(f"{function.__qualname__} takes {', '.join(names)}")


def require_kernels(device: devices.DeviceLike) -> None:
    try:
        devices.target_of(device)
    except (RuntimeError, ValueError) as error:
        raise Unsupported(f"this device ({error})") from error
