"""Tells the user what quantising did."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from torch import Tensor
from torch.nn import Module

from torch_fp8.nn.scaled_tensor import ScaledTensor
from torch_fp8.nn.selection import RAGGED

Item = TypeVar("Item")

_LARGE_SHARE = 0.01  # Of the model's memory, for one weight in all its layers together.
_SLOW_BYTES = 1 << 30


def bytes_of(tensor: Tensor) -> int:
    return tensor.stored_bytes if isinstance(tensor, ScaledTensor) else tensor.nbytes


def memory_of(model: Module) -> int:
    return sum(map(bytes_of, (*model.parameters(), *model.buffers())))


def _size(count: int) -> str:
    unit = min(max(count.bit_length() - 1, 10) // 10, 3)
    return f"{count / 1024**unit:.1f} {'KMG'[unit - 1]}iB"


def _weights(count: int) -> str:
    return f"{count} weight{'s' * (count != 1)}"


def with_progress(items: Sequence[Item], memory: int, verbose: bool) -> Iterable[Item]:
    if not verbose or memory < _SLOW_BYTES:
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, "Quantising", console=Console(stderr=True), transient=True)


def show(
    model: Module, count: int, reasons: Mapping[str, str], before: int, training: bool = False
) -> None:
    """Prints to stderr. Weights whose names differ only in a layer's number share a line."""
    after = memory_of(model)
    wide: Counter[tuple[str, str]] = Counter()
    for name, weight in model.named_parameters():
        is_wide = name in reasons and weight.itemsize > 1 and not isinstance(weight, ScaledTensor)
        if is_wide and weight.dim() > 1:
            wide[re.sub(r"(?<=\.)\d+(?=\.)", "*", name), reasons[name]] += weight.nbytes
    weights = f"{_weights(count)} of {type(model).__name__}"
    memory = f"Memory: {_size(before)} before, {_size(after)} after."
    lines = [
        f"torch_fp8: {weights} will train with FP8 products, and stay wide in memory."
        if training
        else f"torch_fp8: quantised {weights}. {memory}"
    ]
    lines += [
        f"  Left wide: {name} ({_size(size)}): {reason}"
        for (name, reason), size in wide.most_common()
        if size >= _LARGE_SHARE * after or reason == RAGGED
    ]
    print("\n".join(lines), file=sys.stderr)


def show_kept(model: Module, scaling: str) -> None:
    """Names the weights that were already quantised in another way."""
    found = Counter(x.scaling for x in model.parameters() if isinstance(x, ScaledTensor))
    for other, count in found.items():
        if other != scaling:
            print(
                f"  Kept as {other}: {_weights(count)}, already quantised. To change that, call "
                "dequantize_model first.",
                file=sys.stderr,
            )
