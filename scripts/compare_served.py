"""Serves a checkpoint with vLLM on loopback, and compares its log-probabilities for a text with
those of `torch_fp8.load`. Arguments after the checkpoint go to `vllm serve`.

python scripts/compare_served.py smollm2-fp8 --max-model-len 1024
"""

import argparse
import http.client
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoTokenizer

import torch_fp8

LOOPBACK = "127.0.0.1"
# By default vLLM reports its usage, and finds its own address by probing an outside one.
OFFLINE = {
    "VLLM_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
TEXT = topics["execmodel"]  # A chapter of Python's manual.
PROMPTS, TOKENS = 4, 128
START_SECONDS = 1800


def request(port: int, path: str, body: dict[str, Any] | None = None) -> bytes:
    with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=600)) as connection:
        headers = {"Content-Type": "application/json"}
        method, payload = ("POST", json.dumps(body)) if body else ("GET", None)
        connection.request(method, path, payload, headers)
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"{path} gave {response.status}: {response.read().decode()}")
        return response.read()


def wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            request(port, "/health")
            return
        except OSError:
            time.sleep(1)
    sys.exit("vLLM did not start.")


@contextmanager
def serving(checkpoint: str, arguments: list[str]) -> Iterator[int]:
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    command = ["vllm", "serve", checkpoint, *arguments, "--host", LOOPBACK, "--port", str(port)]
    with subprocess.Popen(command, env=os.environ | OFFLINE, stdout=sys.stderr) as server:
        try:
            wait_for(server, port)
            yield port
        finally:
            server.terminate()


def served(port: int, prompts: list[list[int]]) -> torch.Tensor:
    """The log-probability of each token but a prompt's first."""
    body = {"prompt": prompts, "max_tokens": 4, "temperature": 0, "prompt_logprobs": 0}
    choices = json.loads(request(port, "/v1/completions", body))["choices"]
    return torch.tensor(
        [
            [next(iter(each.values()))["logprob"] for each in choice["prompt_logprobs"][1:]]
            for choice in choices
        ]
    )


@torch.no_grad()
def loaded(checkpoint: str, prompts: torch.Tensor, attention: str) -> torch.Tensor:
    model = torch_fp8.load(checkpoint, attn_implementation=attention)
    logits = model(prompts.to(model.device)).logits[:, :-1].float().cpu()
    return logits.log_softmax(-1).gather(-1, prompts[:, 1:, None])[..., 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a name or a folder, with a tokenizer")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(options.checkpoint).encode(TEXT)
    prompts = torch.tensor(tokens[: PROMPTS * TOKENS]).view(PROMPTS, TOKENS)
    with serving(options.checkpoint, options.arguments) as port:
        theirs = served(port, prompts.tolist())
    ours = loaded(options.checkpoint, prompts, "sdpa")
    print(f"loaded: a mean log-probability of {ours.mean():.3f} over {ours.numel()} tokens")
    # A last place decides how an input rounds to FP8, so any other order of sums moves the result.
    control = loaded(options.checkpoint, prompts, "eager")
    for name, other in (("served", theirs), ("loaded with eager attention", control)):
        differences = (other - ours).abs()
        print(
            f"{name}: {other.mean():.3f}. A token's differs by {differences.mean():.3f} on average "
            f"and {differences.max():.3f} at most"
        )


if __name__ == "__main__":
    main()
