"""Draws an operator's arguments: any valid ones, and now and then one that is spoiled."""

import math
import os
import re

import oracle
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from oracle import BF16, E2M1, E8M0, FP8, FP16, FP32, INT4, WIDE
from samples import COVERS, FOUR_BIT, four_bit
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

PAIRS = [
    *((a, b) for a in FP8 for b in FP8),
    *((half, other) for half in (FP16, BF16) for other in (*FP8, torch.int8, half)),
    *((other, half) for half in (FP16, BF16) for other in (*FP8, torch.int8)),
    *[(torch.int8, torch.int8)] * 4,
]

seeded = settings(
    max_examples=int(os.getenv("TORCH_FP8_TEST_EXAMPLES", "40")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def drawn(test):
    @settings(seeded, max_examples=3 * seeded.max_examples)
    @given(random=st.randoms(use_true_random=True))
    def run(real_device, random):
        test(Draw(random, real_device))

    run.__name__ = test.__name__
    return run


def widened(weight, scale, other):
    """A 4-bit weight of [..., N, K / 2] as a product with an operand of type `other` reads it."""
    k, scale = 2 * weight.shape[-1], torch.atleast_2d(scale)
    group = next(1 << i for i in range(4, 31) if -(-k // (1 << i)) <= scale.shape[-1])
    return oracle.unpacked(weight, scale, group, FP16 if other == FP16 else BF16)


def bytes_of(x):
    """The address of each byte of each element."""
    places = torch.zeros((), dtype=torch.int64)
    for size, stride in zip(x.shape, x.stride(), strict=True):
        places = places[..., None] + torch.arange(size) * stride * x.itemsize
    return x.data_ptr() + (places.reshape(-1, 1) + torch.arange(x.itemsize)).flatten()


def ones(shape, dtype, device):
    values = torch.ones(shape, device=device)
    return values.to(INT4).view(E2M1) if dtype == E2M1 else values.to(dtype)


class Draw:
    def __init__(self, random, device):
        self.random, self.device, self.choice = random, device, random.choice
        torch.manual_seed(random.getrandbits(32))

    def chance(self, probability):
        return self.random.random() < probability

    def size(self, most):
        if self.chance(0.15):
            return self.choice([0, 1, 1])
        size = self.random.randint(1, most)
        return size if self.chance(0.5) else 16 * math.ceil(size / 16)

    def leading(self):
        return tuple(self.choice([0, *[1, 2, 3] * 8]) for _ in range(self.choice([0, 0, 1, 2, 3])))

    def broadcasting_to(self, shape):
        kept = shape[self.random.randint(0, len(shape)) if self.chance(0.5) else 0 :]
        return tuple(size if self.chance(0.7) else 1 for size in kept)

    def strides(self, shape):
        """With the dimensions in any order, and gaps between elements or between rows."""
        order, strides = list(range(len(shape)))[::-1], [0] * len(shape)
        if self.chance(0.5):
            self.random.shuffle(order)
        stride = self.choice([1, 1, 1, 2])
        for dim in order:
            strides[dim] = stride
            stride = stride * max(shape[dim], 1) + self.choice([0, 0, 0, 1, 16])
        return strides, stride

    def placed(self, values, may_repeat=True):
        """Amid NaN, at any alignment. An input's elements may share memory."""
        if values.dtype == E2M1:
            return self.placed(values.view(INT4), may_repeat).view(E2M1)
        (strides, span), offset = self.strides(values.shape), self.choice([0, 0, 1, 3, 16])
        buffer = torch.full(((span + offset) * values.itemsize,), 255, dtype=torch.uint8)
        buffer = buffer.to(self.device).view(values.dtype)
        x = buffer.as_strided(values.shape, strides, offset).copy_(values)
        if may_repeat and x.dim() and x.numel() and self.chance(0.1):
            return x.narrow(self.random.randrange(x.dim()), 0, 1).expand(x.shape)
        return x

    def tensor(self, shape, dtype, magnitude=1.0):
        values = torch.randn(shape).clamp(-3, 3) * (40 if dtype == torch.int8 else magnitude)
        return self.placed(oracle.rounded(values.numpy(), dtype))

    def wide(self, shape):
        return self.tensor(shape, self.choice(WIDE))

    def indices(self, values, may_repeat=False):
        return self.placed(values.to(self.choice([torch.int32, torch.int64])), may_repeat)

    def offsets(self, groups, most):
        return self.indices(torch.randint(most + 1, (groups,)).sort().values, may_repeat=True)

    def maybe(self, value):
        return value if self.chance(0.5) else None

    def magnitude(self, dtype):
        return 2.0 ** self.choice([0, 0, -20, 14] if dtype == FP16 else [0, 0, -130, -70, 70, 125])

    def scale(self, shape, cover, exponents=0):
        """For [..., rows, K], near 2^exponents."""
        blocks = zip(shape[-2:], COVERS[cover], strict=True)
        sizes = (*self.broadcasting_to(shape[:-2]), *(-(-d // b) if b else 1 for d, b in blocks))
        exponents = torch.as_tensor(exponents)
        dtypes = [FP32, BF16, E8M0] + [FP16] * bool((exponents.abs() < 8).all())
        values = (torch.rand(sizes) + 0.5) * exponents.float().exp2()
        return self.placed(
            oracle.rounded(values.numpy(), E8M0 if cover == "mx" else self.choice(dtypes))
        )

    def operands(self, of_a, of_b):
        """`of_b` is [..., N, K]. The scales may be extreme, as long as their product is not."""
        covers = [self.choice(list(COVERS)) for _ in range(2)]
        blocks = [COVERS[cover][1] for cover in covers]
        exponents = self.choice([0, 0, 30, -60, 100, 120, -120])
        if blocks[0] == blocks[1] != 0 and self.chance(0.5):
            exponents = exponents * torch.randint(-1, 2, (-(-of_a[-1] // blocks[0]),))
        # On a GPU, the scales that change along K must be in range without the others.
        if self.device.type == "cuda" and any(blocks):
            exponents = 0
        scales = [self.scale(of_a, covers[0], exponents), self.scale(of_b, covers[1], -exponents)]
        if not torch.as_tensor(exponents).any():
            scales = [scale if self.chance(0.8) else None for scale in scales]
        types = self.choice(PAIRS)
        return {
            "a": self.tensor(of_a, types[0]),
            "b": self.tensor(of_b, types[1]).mT,
            "scale_a": self.shortened(scales[0], of_a),
            "scale_b": self.shortened(scales[1], of_b, transposed=True),
        }

    def four_bit_operands(self, of_a, of_b):
        dtype, exponent = self.choice([*FP8, *[FP16, BF16] * 3]), self.choice([0, 0, 30, -100])
        covers = [name for name, (_, block) in COVERS.items() if dtype in FP8 or not block]
        data, scale, _ = four_bit(of_b, self.choice(list(FOUR_BIT)), BF16, "cpu", pow2=False)
        cover = self.choice(covers)
        exponent *= self.device.type == "cpu" or not COVERS[cover][1]
        scale_a, outer = self.scale(of_a, cover, exponent), self.choice(["tensor", "row"])
        outer = self.scale(of_b, outer, -exponent)
        return {
            "a": self.tensor(of_a, dtype),
            "b": self.placed(data).mT,
            "scale_a": self.shortened(scale_a, of_a) if exponent or self.chance(0.5) else None,
            "scale_b": self.placed(scale).mT,
            "global_scale_b": outer.mT if exponent or self.chance(0.5) else None,
        }

    def any_operands(self, of_a, of_b):
        has_four_bits = of_a[-1] % 16 == 0 and self.chance(0.4)
        return (self.four_bit_operands if has_four_bits else self.operands)(of_a, of_b)

    def shortened(self, scale, shape, transposed=False):
        """Perhaps with no dimensions, or with one."""
        if scale is None:
            return None
        if scale.numel() == 1 and self.chance(0.5):
            return scale.reshape([1] * self.random.randint(0, 3))
        if len(shape) == 2 and scale.shape == (shape[0], 1) and self.chance(0.5):
            return scale[:, 0]
        return scale.mT if transposed else scale

    def out(self, shape, dtype, others):
        """With memory of its own, or anywhere in that of another argument."""
        hosts = [x for x in tree_leaves(others) if isinstance(x, torch.Tensor)]
        strides, span = self.strides(shape)
        hosts = [x for x in hosts if x.untyped_storage().nbytes() >= span * dtype.itemsize]
        if hosts and self.chance(0.4):
            storage = self.choice(hosts).untyped_storage()
            offset = self.random.randint(0, storage.nbytes() // dtype.itemsize - span)
            return torch.empty(0, dtype=dtype, device=self.device).set_(
                storage, offset, shape, strides
            )
        return self.placed(oracle.rounded(torch.full(shape, torch.nan).numpy(), dtype), False)

    def spoiled(self, x):
        shape = list(x.shape)
        if shape:
            shape[self.random.randrange(len(shape))] += 1
        other_type = self.choice(
            [torch.float64, torch.int32, torch.bool, torch.complex64, E8M0, FP32]
        )
        return self.choice(
            [
                lambda: x.to("meta"),
                lambda: torch.ones(x.shape, device=x.device).to(other_type),
                lambda: ones(shape, x.dtype, x.device),
                lambda: x[None],
                lambda: x[0] if x.dim() and len(x) else x.flatten(),
                lambda: x.mT if x.dim() > 1 else x[..., None],
            ]
        )()

    def call(self, operator, arguments, written=("out",)):
        """Gives the arguments as they were before the call and its result, or None if it was
        refused. A spoiled argument may be refused, a true overlap must be, and nothing else is."""
        leaves, layout = tree_flatten(arguments)
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        if is_spoiled := bool(places) and self.chance(0.2):
            sound = leaves[self.choice(places)]
            spoiled = self.spoiled(sound)
            leaves = [spoiled if x is sound else x for x in leaves]  # An addend may be `out`.
        arguments = tree_unflatten(leaves, layout)
        before = [x.clone() if i in places else x for i, x in enumerate(leaves)]
        overlaps = has_overlap(arguments)
        try:
            result = operator(**arguments)
        except RuntimeError as error:
            assert is_spoiled or (overlaps and "overlaps" in str(error)), error
            names = "|".join([*arguments, "output"])
            assert re.match(rf"fp8::{operator.__name__}: .*\b({names})\b", str(error)), error
            return None
        assert not overlaps
        if places and all(leaves[place].is_meta for place in places):
            assert all(each.is_meta for each in tree_leaves(result))
            return None
        outs = tree_leaves([arguments.get(name) for name in written])
        for place in places:
            if not any(leaves[place] is out for out in outs):
                oracle.assert_same_bits(leaves[place], before[place])
        return tree_unflatten(before, layout), outs if result is None else result


def has_overlap(arguments):
    def addresses(values):
        tensors = [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and not x.is_meta]
        return torch.cat([torch.empty(0, dtype=torch.int64), *map(bytes_of, tensors)])

    if (out := arguments.get("out")) is None:
        return False
    written, others = addresses(out), [x for x in arguments.values() if x is not out]
    storages = {x.untyped_storage().data_ptr() for x in tree_leaves(out)}
    near = [
        x
        for x in tree_leaves(others)
        if isinstance(x, torch.Tensor) and x.untyped_storage().data_ptr() in storages
    ]
    return len(written.unique()) < len(written) or bool(torch.isin(addresses(near), written).any())
