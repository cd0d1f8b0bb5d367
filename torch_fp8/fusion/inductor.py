"""The pass, and its place in Inductor. It is imported when Inductor is."""

import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.custom_graph_pass import CustomGraphModulePass, get_hash_for_files
from torch._inductor.fx_passes import post_grad
from torch._inductor.pattern_matcher import PatternMatcherPass, is_mutation_op
from torch.fx import Graph, GraphModule, Node

from torch_fp8.fusion import gates, norms
from torch_fp8.fusion.layers import LINEAR, Layer, quantize_once


def _may_be_reordered(node: Node) -> bool:
    """A fused operator reads its inputs later than the first operator that it replaces."""
    return not is_mutation_op(node) and "stream" not in node.meta.get("custom", {})


def fuse(graph: Graph) -> None:
    if not graph.find_nodes(op="call_function", target=LINEAR):
        return
    nodes = list(itertools.takewhile(_may_be_reordered, graph.nodes))
    sharers = defaultdict(list)
    for layer in filter(None, map(Layer.of, nodes)):
        if layer.quantizes:
            sharers[layer.input_key].append(layer)
    # The fused kernels leave out roundings to 16 bits, as Inductor's own do unless told not to.
    may_skip_roundings = not config.emulate_precision_casts
    for layers in sharers.values():
        if not (may_skip_roundings and norms.fuse(layers)) and len(layers) > 1:
            quantize_once(layers)
    for node in nodes if may_skip_roundings else ():
        gates.fuse(node)
    graph.eliminate_dead_code()
    # Gradients are already traced, and the autograd kernel would double a call's time on the host.
    for node in graph.find_nodes(op="call_function", target=LINEAR):
        node.target = torch.ops.torch_fp8.linear.default


class _Pass(PatternMatcherPass):
    def apply(self, gm: Any) -> int:
        fuse(gm.graph if isinstance(gm, GraphModule) else gm)
        return 0


class _CacheKey(CustomGraphModulePass):
    """Inductor's cache keys cover the passes of back ends, and not those in its own list. No graph
    has this back end's device, so it is never called."""

    def __call__(self, gm: GraphModule) -> None:
        fuse(gm.graph)

    def uuid(self) -> bytes:
        package = Path(__file__).parent.parent
        sources = sorted([*package.glob("fusion/*.py"), *package.glob("nn/*.py")])
        return get_hash_for_files(tuple(map(str, sources)))


# `config.post_grad_custom_pre_pass` would be the program's to overwrite, and holds for one thread.
post_grad.pass_patterns.append(_Pass("torch_fp8"))
custom_backend_passes["torch_fp8"] = _CacheKey()
