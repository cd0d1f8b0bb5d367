"""Checks and times one problem, beside PyTorch's own ways to compute it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_fp8 import reference
from torch_fp8.bench.pools import PoolOperands, PoolProblem
from torch_fp8.formats import DTYPES, FP8_DTYPES
from torch_fp8.tuning import timing, vendor
from torch_fp8.tuning.attention import AttentionOperands
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import POOL, Config, Problem
from torch_fp8.tuning.steering import Explanation, forced, observe_one

Peers = dict[str, Callable[[Any], timing.Call]]
AnyProblem = Problem | PoolProblem
AnyOperands = Operands | AttentionOperands | PoolOperands

PEERS: Peers = {
    "fp8": vendor.fp8_call,
    "bf16": vendor.bf16_call,
}
_ATTENTION_PEERS: Peers = {"bf16": AttentionOperands.bf16_call}
_POOL_PEERS: Peers = {"bf16": PoolOperands.bf16_call, "copy": PoolOperands.copy_call}
_PASS_US = 1000.0  # Long enough that a graph's own launch is lost in it.


@dataclass(frozen=True)
class Settings:
    fill: str = "normal"
    # Each operand is `row` (rows are contiguous) or `col`, with a stride, or None for no padding.
    layouts: tuple[str, str] = ("row", "col")
    strides: tuple[int | None, int | None, int | None] = (None, None, None)
    kernels: str | None = None  # A glob pattern. None is what dispatch chooses.
    splits: Sequence[int] = ()
    copies: int | None = None  # Of what is rotated. None is enough to exceed the cache.
    warmup: int = 2
    iterations: int = 9
    verify: bool = True
    peers: Sequence[str] = (*PEERS, "copy")  # Those that the operator has.


@dataclass(frozen=True)
class Result:
    problem: AnyProblem
    config: Config
    source: str
    error: float | None  # The worst error as a share of its bound, if checked. Above 1 is wrong.
    time_us: float | None  # A wrong result is not timed.
    peer_us: dict[str, float]  # Only of the peers that take the problem.
    nbytes: int

    def rate(self, amount: float) -> float | None:
        """Per microsecond."""
        return amount / self.time_us if self.time_us else None

    def ratio(self, peer: str) -> float | None:
        return self.rate(self.peer_us[peer]) if peer in self.peer_us else None

    @property
    def tflops(self) -> float | None:
        return self.rate(1e-6 * self.problem.operations)

    @property
    def gigabytes_per_second(self) -> float | None:
        return self.rate(1e-3 * self.nbytes)


def laid_out(x: Tensor, name: str, layout: str, stride: int | None) -> Tensor:
    rows = x.mT if layout == "col" else x
    width = rows.shape[-1]
    if stride is not None and stride < width:
        raise ValueError(f"the stride of {name} is {stride}, but it must be at least {width}")
    if stride is not None or not rows.is_contiguous():
        rows = rows.new_empty(*rows.shape[:-1], stride or width)[..., :width].copy_(rows)
    return rows.mT if layout == "col" else rows


def _refuse_layouts(settings: Settings, reason: str) -> None:
    if (settings.layouts, settings.strides) != (Settings.layouts, Settings.strides):
        raise ValueError(f"{reason}, so it takes no layout or stride")


def make_operands(problem: AnyProblem, device: torch.device, settings: Settings) -> AnyOperands:
    if isinstance(problem, PoolProblem):
        _refuse_layouts(settings, "a pool's input is channels-last")
        return PoolOperands.make(problem, device, settings.fill)
    if problem.heads:
        _refuse_layouts(settings, "attention's tensors are contiguous")
        return AttentionOperands.make(problem, device, settings.fill)
    if problem.gated and settings.strides[2] is not None:
        raise ValueError("gated_gemm allocates its own output, so that takes no stride")
    plain = Operands.make(problem, device, settings.fill)
    if problem.taps:
        _refuse_layouts(settings, "a convolution is channels-last")
        return plain
    layout_b = "row" if problem.row_major_b else settings.layouts[1]
    return replace(
        plain,
        a=laid_out(plain.a, "a", settings.layouts[0], settings.strides[0]),
        b=laid_out(plain.b, "b", layout_b, settings.strides[1]),
        out=laid_out(plain.out, "the output", "row", settings.strides[2]),
    )


def relative_step(dtype: torch.dtype) -> float:
    """torch's eps for e5m2fnuz is half the true one."""
    return 0.25 if dtype == torch.float8_e5m2fnuz else torch.finfo(dtype).eps


def float_type(operands: Operands) -> torch.dtype:
    """The output's type. int32 sums are compared as fp32."""
    return operands.out.dtype if operands.out.is_floating_point() else torch.float32


def error_bound(operands: Operands, expected: Tensor) -> Tensor:
    """How far each result may lie from the fp32 reference.

    Each of two fp32 accumulations loses at most 2^-24 of the products' magnitudes for each term.
    A GPU's matrix unit may keep only 13 bits: over runs short enough for 1e-3 in all, or with fast
    accumulation over every instruction's 32 terms. Rounding the output adds half a step.
    """
    problem, dtype = operands.problem, float_type(operands)
    relative = 2 * (problem.k + 8) * 2.0**-24
    if operands.a.is_cuda:
        relative = max(relative, 1e-3, problem.fast_accum * problem.k / 32 * 2.0**-13)
    error, info = relative * operands.magnitudes(), torch.finfo(dtype)
    if problem.gated:
        # silu's slope is below 1.1, and it is no larger than its argument.
        (gate, up), (gate_error, up_error) = (x.chunk(2, -1) for x in (operands.product(), error))
        error = 1.1 * gate_error * (up.abs() + up_error) + gate.abs() * up_error
    largest = expected.abs() + error
    scale = None
    if problem.out_scaling != "none":
        _, scale = reference.quantize(largest, dtype, problem.out_scaling)
    least_normal = info.smallest_normal * reference.expand_scale(scale, largest)
    return error + relative_step(dtype) / 2 * largest.clamp(
        min=torch.as_tensor(least_normal, device=largest.device)
    )


def checker(operands: Operands) -> Callable[[Config], float]:
    """Gives a configuration's worst error as a share of its bound."""
    largest = torch.finfo(float_type(operands)).max
    expected = operands.product()
    if operands.problem.gated:
        expected = reference.gate(expected, "silu")
    if operands.out.dtype in FP8_DTYPES and operands.problem.out_scaling == "none":
        expected = expected.clamp(-largest, largest)
    bound = error_bound(operands, expected)

    def worst_error(config: Config) -> float:
        errors = (forced(config)(operands.run_poisoned)().float() - expected).abs() / bound
        return errors.nan_to_num(math.inf, math.inf).max().item()

    return worst_error


def _attention_checker(operands: AttentionOperands) -> Callable[[Config], float]:
    error_of = operands.checker()
    return lambda config: error_of(forced(config)(operands.run_poisoned)())


def _pool_error(operands: PoolOperands) -> float:
    """A maximum is exact. A mean has the error of two fp32 sums, and is then rounded."""
    problem, result, expected = operands.problem, operands.run().float(), operands.expected()
    if problem.pool == "max":
        return 0 if torch.equal(result, expected) else math.inf
    dtype, taps = DTYPES[problem.out], problem.kernel_size**problem.axes
    error, info = 2 * (taps + 8) * 2.0**-24 * operands.expected(Tensor.abs), torch.finfo(dtype)
    largest = (expected.abs() + error).clamp(min=info.smallest_normal)
    errors = (result - expected).abs() / (error + relative_step(dtype) / 2 * largest)
    return errors.nan_to_num(math.inf, math.inf).max().item()


def _configs(explanation: Explanation, settings: Settings) -> list[Config]:
    chosen = explanation.config
    if settings.kernels is None and not settings.splits:
        return [chosen]
    pattern = {None: chosen.kernel, "all": "*"}.get(settings.kernels, str(settings.kernels))
    configs = [
        config
        for config in explanation.candidates
        if fnmatchcase(config.kernel, pattern) and config.split_k in (settings.splits or [1])
    ]
    if not configs:
        allowed = sorted(
            {c.split_k for c in explanation.candidates if fnmatchcase(c.kernel, pattern)}
        )
        hint = f"it allows split-K {allowed}" if allowed else "--kernel all shows those that do"
        raise ValueError(f"no kernel {pattern!r} runs {explanation.problem} as asked: {hint}")
    return configs


def _peer_timers(
    copies: Sequence[AnyOperands], repeats: int, peers: Peers, device: torch.device
) -> Iterator[tuple[str, timing.Timer]]:
    for name, peer in peers.items():
        if name == "fp8" and device.type == "cpu":
            continue  # For most CPUs PyTorch has only a slow fallback, which is no yardstick.
        try:
            yield name, timing.Timer([peer(each) for each in copies] * repeats, device)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError):
            continue  # PyTorch does not take this problem, which the report shows.


def _times_us(
    operands: AnyOperands,
    device: torch.device,
    configs: Sequence[Config],
    peers: Peers,
    modelled_us: float,
    settings: Settings,
) -> tuple[dict[Config, float], dict[str, float]]:
    """Of each configuration, and of each peer."""
    if device.type != "cpu":
        torch.cuda.empty_cache()  # Each earlier graph left a pool, which no capture can free.
    count = settings.copies or timing.copies_to_leave_cache(
        operands.rotated_bytes, device, operands.problem.operations
    )
    copies = [operands, *(operands.with_own_weights() for _ in range(count - 1))]
    call_us = modelled_us or timing.rough_us(operands.run, device)
    repeats = math.ceil(_PASS_US / max(call_us, 5) / count)
    ours = [
        timing.Timer([forced(c)(each.run) for each in copies] * repeats, device) for c in configs
    ]
    wanted = {name: peers[name] for name in settings.peers if name in peers}
    theirs = dict(_peer_timers(copies, repeats, wanted, device))
    times = timing.median_times_us([*ours, *theirs.values()], settings.iterations, settings.warmup)
    return (
        dict(zip(configs, times, strict=False)),
        dict(zip(theirs, times[len(ours) :], strict=True)),
    )


def _measure_pool(operands: PoolOperands, settings: Settings) -> Result:
    if settings.kernels or settings.splits:
        raise ValueError("a pool has no kernels or splits to choose from")
    problem, error = operands.problem, _pool_error(operands) if settings.verify else None
    configs = [POOL] * ((error or 0) <= 1)
    ours, peers = _times_us(operands, operands.x.device, configs, _POOL_PEERS, 0, settings)
    return Result(problem, POOL, "default", error, ours.get(POOL), peers, problem.nbytes)


@torch.inference_mode()
def measure(operands: AnyOperands, settings: Settings) -> list[Result]:
    if isinstance(operands, PoolOperands):
        return [_measure_pool(operands, settings)]
    explanation = observe_one(operands.run)
    configs = _configs(explanation, settings)
    if isinstance(operands, AttentionOperands):
        make_checker = partial(_attention_checker, operands)
        peers, nbytes = _ATTENTION_PEERS, operands.problem.nbytes
    else:
        make_checker, peers = partial(checker, operands), PEERS
        nbytes = operands.a.nbytes + operands.b.nbytes + operands.out.nbytes
    errors: dict[Config, float] = {}
    if settings.verify:
        errors.update(zip(configs, map(make_checker(), configs), strict=True))

    right = [config for config in configs if errors.get(config, 0) <= 1]
    modelled_us = min(explanation.candidates.values())
    our_us, peer_us = _times_us(operands, operands.out.device, right, peers, modelled_us, settings)
    return [
        Result(
            operands.problem,
            config,
            explanation.source if config == explanation.config else "forced",
            errors.get(config),
            our_us.get(config),
            peer_us,
            nbytes,
        )
        for config in configs
    ]
