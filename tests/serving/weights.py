"""Random checkpoints in the formats that servers read, and what their layers give in float64."""

from typing import NamedTuple

import oracle
import torch
from oracle import BF16, E4M3, E8M0, exact

CPU = torch.device("cpu")
_BLOCKS = {"row": (1, None), "block": (128, 128), "mx": (1, 32)}


class Weight(NamedTuple):
    codes: torch.Tensor  # [N, K]
    scale: torch.Tensor  # As a checkpoint holds it.

    def values(self):
        scale = self.scale.view(E8M0) if self.scale.dtype == torch.uint8 else self.scale
        return exact(self.codes) * oracle.spread(scale, self.codes.shape)


def weight(scaling, n, k, sparse=False):
    """Servers give a joined layer one tensor scale, and with these codes and powers of two that
    loses nothing. The negative zeros are NaNs in FNUZ, unless they are converted.

    A sparse weight has one term in a row, so an error in its input is not amplified.
    """
    codes = -torch.randint(-8, 9, (n, k)).float()
    if sparse:
        codes *= torch.nn.functional.one_hot(torch.randint(k, (n,)), k)
    if scaling == "tensor":
        return Weight(codes.to(E4M3), 2.0 ** torch.randint(-7, -4, (1,)))
    rows, columns = _BLOCKS[scaling]
    shape = (-(-n // rows), -(-k // (columns or k)))
    if scaling == "mx":
        return Weight(codes.to(E4M3), torch.randint(120, 124, shape, dtype=torch.uint8))
    return Weight(codes.to(E4M3), 2.0 ** (torch.rand(shape) * 3 - 7))


def inputs(m, k):
    """Rows and blocks differ in size, so that each way of scaling them gives other codes."""
    sizes = torch.rand(m, k // 32).repeat_interleave(32, 1) + 0.25
    return (torch.randn(m, k) * sizes).to(BF16)


def quantize(x, scaling, dtype, pow2=False):
    """The codes, and a scale for each block of a row. `scaling` may also be a static scale."""
    x = x.float()
    if isinstance(scaling, float):
        block, scale = x.shape[1], torch.full((len(x), 1), scaling)
    else:
        block = {"row": x.shape[1], "1x128": 128, "mx": 32}[scaling]
        scale = x.unflatten(1, (-1, block)).abs().amax(-1) / torch.finfo(dtype).max
        scale = scale.log2().ceil().exp2() if pow2 or scaling == "mx" else scale
    return oracle.rounded((x / scale.repeat_interleave(block, 1)).numpy(), dtype), scale


def quantized(x, scaling, dtype, pow2=False):
    """The values that the product sees."""
    if scaling is None:
        return exact(x)
    codes, scale = quantize(x, scaling, dtype, pow2)
    return exact(codes) * oracle.spread(scale, x.shape)


def linear(x, w, bias=None):
    """The result for float64 operands, and a bound on the error of its fp32 sums."""
    bias = 0 if bias is None else exact(bias)
    magnitudes = x.abs() @ w.abs().T + abs(bias)
    return x @ w.T + bias, oracle.sum_error(w.shape[1], magnitudes, CPU)


def swiglu(limit=torch.inf, factor=1.0, offset=0.0):
    def activation(gate, up):
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return gate * torch.sigmoid(factor * gate) * (up + offset)

    return activation


def expert(x, gate, up, down, activation, biases=(None, None, None), static_scale=0.0, fp8=True):
    """One expert's result, and a bound on its error. Its hidden values are not reproduced bit for
    bit, because a last place decides how they round to FP8."""
    (g, g_error), (u, u_error) = linear(x, gate, biases[0]), linear(x, up, biases[1])
    g_error, u_error = g_error + 2**-8 * g.abs(), u_error + 2**-8 * u.abs()  # Half a bf16 step.
    hidden = activation(g, u)
    corners = [activation(g + i * g_error, u + j * u_error) for i in (-1, 1) for j in (-1, 1)]
    error = (torch.stack(corners) - hidden).abs().amax(0) + 2**-8 * hidden.abs()
    # e4m3 rounds within 2^-4, or half a subnormal step of a scale that is at most amax / 120.
    scale = (hidden.abs().amax(1, keepdim=True) / 120).clamp(min=static_scale)
    if fp8:
        error = error + 2**-4 * (hidden.abs() + error) + 2**-10 * scale
    y, y_error = linear(hidden, down, biases[2])
    return y, y_error + error @ down.abs().T + 2**-8 * y.abs()


def routes(tokens, experts, top_k):
    ids = torch.rand(tokens, experts).argsort(1)[:, :top_k].int().contiguous()
    return ids, torch.rand(tokens, top_k) + 0.25


def mixture(results, ids, weights):
    """The weighted sum of `results`, which maps an expert to its result and its error."""
    shares = {each: (exact(weights) * (ids == each)).sum(1, keepdim=True) for each in results}
    return [sum(shares[each] * pair[part] for each, pair in results.items()) for part in (0, 1)]
