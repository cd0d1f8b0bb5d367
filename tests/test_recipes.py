import dataclasses

import pytest
import samples
import torch
from oracle import E4M3

from torch_fp8 import quantize
from torch_fp8.recipes import LAYOUTS, RECIPES, block_size


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_describes_the_scale_that_quantize_gives(name):
    layout = LAYOUTS[name]
    for shape in [(), (300,), (0, 40), (3, 0), (129, 257), (2, 3, 128, 64)]:
        _, scale = quantize(torch.ones(shape), E4M3, name)
        assert (layout.scale_shape(shape), layout.dtype) == (scale.shape, scale.dtype)


@pytest.mark.parametrize("name", LAYOUTS)
def test_block_sizes_are_read_back_from_shapes(name):
    for size in (129, 256, 1000):
        counts = LAYOUTS[name].matrix_shape(size, size)
        expected = [block or size for block in samples.COVERS[name]]
        assert [block_size(size, count) for count in counts] == expected


def test_a_scale_that_fits_no_block_size_is_refused():
    with pytest.raises(ValueError, match=r"has 3 entries .* of 256, .* one of 1, 2, 8, 256"):
        block_size(256, 3)


def test_recipes_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        RECIPES["row"].weight = LAYOUTS["mx"]


def test_one_graph_serves_every_size():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    @torch.compile(fullgraph=True, dynamic=True, backend=backend)
    def scale_and_block(x):
        _, scale = quantize(x, E4M3, RECIPES["block"].input.name)
        predicted = x.new_zeros(RECIPES["block"].input.scale_shape(x.shape))
        return scale + predicted, block_size(x.shape[1], scale.shape[1])

    for shape, expected in [((5, 300), (5, 3)), ((9, 1000), (9, 8))]:
        scale, block = scale_and_block(torch.ones(shape))
        assert (scale.shape, block) == (expected, 128)
    assert len(graphs) == 1
