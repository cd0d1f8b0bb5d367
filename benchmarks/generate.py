"""transformers' own Llama with random weights, through `generate`: bf16 beside `quantize_model`.

The default shape is Llama 3 8B's, which takes 26 GB for a case, and up to 32 GB while it is
quantised. The compiled cases are held at once. On a CPU, pass --tiny.
"""

import argparse
import copy
import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from multiprocessing import get_context
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import torch_fp8
from torch_fp8 import devices
from torch_fp8.cli import common
from torch_fp8.recipes import LAYER_RECIPES

Row = tuple[str, float, float]  # The work, and its time in bf16 and in FP8.


class Size(NamedTuple):
    width: int
    hidden: int
    heads: int
    vocabulary: int
    layers: int
    long_prompt: int  # For prefill.
    short_prompt: int
    new_tokens: int


LLAMA_3_8B = Size(4096, 14336, 32, 128256, 32, 2048, 128, 65)
TINY = Size(128, 384, 4, 256, 1, 32, 8, 9)

# FP8's roundings leave a deep random model's logits near these, and a wrong scale leaves them
# unrelated.
_LEAST_SIMILARITY = 0.9


def medians(samplers: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """They take turns, so that a drifting clock favours none. Three rounds are dropped, in which
    torch compiles, warms up and captures."""
    samples = [[sample() for sample in samplers] for _ in range(3 + rounds)]
    return [statistics.median(column) for column in zip(*samples[3:], strict=True)]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def host_times(device: torch.device, scaling: str) -> Iterator[Row]:
    """The layer is so small that its arithmetic takes no time, and the launches fit the queue."""
    size, calls = 256 if device.type == "cuda" else 16, 200
    wide = torch.nn.Linear(size, size, False, device, torch.bfloat16)
    x = torch.randn(1, 1, size, device=device, dtype=torch.bfloat16)
    # A launch does not wait, and some containers count a thread's time in ticks of 10 ms.
    clock = time.perf_counter if device.type == "cuda" else time.thread_time

    def host_us(layer: torch.nn.Module) -> float:
        synchronize(device)
        start = clock()
        for _ in range(calls):
            layer(x)
        return (clock() - start) / calls * 1e6

    swapped = torch_fp8.quantize_model(copy.deepcopy(wide), scaling, verbose=False)
    layers = (wide, swapped, torch_fp8.nn.Linear.from_float(wide, scaling))
    bf16, *ours = medians([partial(host_us, layer) for layer in layers], 51)
    for name, us in zip(("a ScaledTensor's layer", "torch_fp8.nn.Linear"), ours, strict=True):
        yield f"host time of {name}, us", bf16, us


def llama(size: Size, device: torch.device) -> Any:
    config = transformers.LlamaConfig(
        hidden_size=size.width,
        intermediate_size=size.hidden,
        num_attention_heads=size.heads,
        num_key_value_heads=size.heads // 4,
        vocab_size=size.vocabulary,
        num_hidden_layers=size.layers,
        max_position_embeddings=2 * size.long_prompt,
        eos_token_id=None,
    )
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for layer in model.model.layers:  # As GPT-2 is drawn, so that depth does not amplify errors.
        for projection in (layer.self_attn.o_proj, layer.mlp.down_proj):
            projection.weight.mul_((2 * size.layers) ** -0.5)
    model.model.embed_tokens.weight.normal_()
    return model.eval()


class Generator:
    """Calls `generate` on one prompt, eagerly or compiled with a static cache."""

    def __init__(self, model: Any, prompt: Tensor, most_tokens: int, compiled: bool) -> None:
        self.model, self.prompt, self.cache = model, prompt, None
        self.options: dict[str, Any] = {"do_sample": False, "pad_token_id": 0}
        if not compiled:
            return
        config, (batch, length) = model.config, prompt.shape
        # One cache serves every call, because a CUDA graph holds its address.
        self.cache = transformers.StaticCache(config=config, max_cache_len=length + most_tokens)
        self.cache.early_initialization(
            batch, config.num_key_value_heads, config.head_dim, model.dtype, prompt.device
        )
        how = transformers.CompileConfig(fullgraph=True, dynamic=False)
        how._compile_all_devices = True
        # `generate` compiles the prefill only if it is given a chunk size.
        self.options |= {
            "past_key_values": self.cache,
            "compile_config": how,
            "prefill_chunk_size": length if most_tokens == 1 else None,
        }

    def generate(self, tokens: int, **options: Any) -> Any:
        if self.cache is not None:
            self.cache.reset()
        mask = torch.ones_like(self.prompt)
        return self.model.generate(
            self.prompt, attention_mask=mask, max_new_tokens=tokens, **self.options, **options
        )

    def total_ms(self, tokens: int) -> float:
        synchronize(self.prompt.device)
        start = time.perf_counter()
        self.generate(tokens)
        synchronize(self.prompt.device)
        return (time.perf_counter() - start) * 1e3

    def step_ms(self, tokens: int) -> float:
        return (self.total_ms(tokens) - self.total_ms(1)) / (tokens - 1)


class Case(NamedTuple):
    name: str
    length: int  # Of the prompt.
    tokens: int
    compiled: bool


def cases_of(size: Size) -> dict[str, Case]:
    decode = (size.short_prompt, size.new_tokens)
    return {
        "eager": Case(f"eager generate of {size.new_tokens} tokens, ms", *decode, False),
        "decode": Case("compiled decode, ms a token", *decode, True),
        "prefill": Case(
            f"compiled prefill of {size.long_prompt} tokens, ms", size.long_prompt, 1, True
        ),
    }


class Setup(NamedTuple):
    size: Size
    device: torch.device
    batch: int
    case: Case
    scaling: str | None  # None is bf16.


@cache
@torch.no_grad()
def generator_of(setup: Setup) -> Generator:
    """Every process draws the same weights and the same prompt."""
    size, device, batch, case, scaling = setup
    torch.manual_seed(0)
    model = llama(size, device)
    prompt = torch.randint(1, size.vocabulary, (batch, case.length), device=device)
    if scaling:
        torch_fp8.quantize_model(model, scaling, verbose=False)
        torch.cuda.empty_cache()
    return Generator(model, prompt, case.tokens, case.compiled)


@torch.no_grad()
def time_ms(setup: Setup) -> float:
    generator, (_, _, tokens, compiled) = generator_of(setup), setup.case
    return generator.step_ms(tokens) if compiled and tokens > 1 else generator.total_ms(tokens)


def generated(setup: Setup) -> tuple[Any, Any]:
    """The tokens, and each step's logits. Arrays pass between processes without shared memory."""
    result = generator_of(setup).generate(
        setup.case.tokens, output_logits=True, return_dict_in_generate=True
    )
    return result.sequences.cpu().numpy(), torch.stack(result.logits, 1).cpu().numpy()


@torch.no_grad()
def check(wide: Setup, sequences: Any, logits: Any) -> None:
    """Compares each step's logits with the eager wide model's for the same tokens."""
    sequences, logits = (torch.tensor(each, device=wide.device) for each in (sequences, logits))
    expected = generator_of(wide).model(sequences[:, :-1], logits_to_keep=wide.case.tokens).logits
    least = torch.cosine_similarity(logits, expected.float(), -1).min().item()
    if not least >= _LEAST_SIMILARITY:
        raise RuntimeError(
            f"in {wide.case.name}, the logits have a cosine of {least:.2f} with bf16's."
        )


def compared(wide: Setup, ours: Setup, rounds: int, run: Callable[..., Any]) -> Row:
    """`run(function, setup, ...)` calls the function where that setup's model lives."""
    bf16, fp8 = medians([partial(run, time_ms, each) for each in (wide, ours)], rounds)
    run(check, wide, *run(generated, ours))
    return wide.case.name, bf16, fp8


def compiled_times(pairs: Sequence[tuple[Setup, Setup]], rounds: int) -> Iterator[Row]:
    """Each model has a process, so that all compile at once. Then one runs at a time."""
    with ExitStack() as stack:
        workers = {
            setup: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            for pair in pairs
            for setup in pair
        }
        for compiling in [worker.submit(time_ms, setup) for setup, worker in workers.items()]:
            compiling.result()

        def run(function: Callable[..., Any], setup: Setup, *arguments: Any) -> Any:
            return workers[setup].submit(function, setup, *arguments).result()

        for pair in pairs:
            yield compared(*pair, rounds, run)


def model_times(size: Size, device: torch.device, options: argparse.Namespace) -> Iterator[Row]:
    cases = [case for key, case in cases_of(size).items() if key in options.cases]
    wide = [Setup(size, device, options.batch, case, None) for case in cases]
    pairs = [(each, each._replace(scaling=options.scaling)) for each in wide]
    for pair in (pair for pair in pairs if not pair[0].case.compiled):
        yield compared(*pair, options.rounds, lambda function, *arguments: function(*arguments))
        generator_of.cache_clear()
        gc.collect()
        torch.cuda.empty_cache()
    yield from compiled_times([pair for pair in pairs if pair[0].case.compiled], options.rounds)


def make_parser() -> common.Parser:
    parser = common.Parser(description=__doc__)
    add, cases = parser.add_argument, ["eager", "decode", "prefill"]
    add("--cases", nargs="*", choices=cases, default=cases, help="besides a layer's host time")
    add("--tiny", action="store_true", help="a model that a CPU runs in a moment")
    add("--layers", type=common.at_least(1), help="fewer compile sooner")
    add("--batch", type=common.at_least(1), default=1)
    add("--scaling", choices=list(LAYER_RECIPES), default="row")
    add("--rounds", type=common.at_least(1), default=5)
    add("--device", help="default: the GPU, if there is one")
    return parser


@common.command(make_parser)
def main(options: argparse.Namespace) -> int:
    device, size = devices.resolve(options.device), TINY if options.tiny else LLAMA_3_8B
    size = size._replace(layers=options.layers or size.layers)
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{devices.describe(device)}, {versions}", flush=True)
    torch.manual_seed(0)
    with torch.no_grad():
        rows = list(host_times(device, options.scaling))
        rows += model_times(size, device, options)
    common.print_table(["work", "bf16", "ours", "ratio"], [(*row, row[1] / row[2]) for row in rows])
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
