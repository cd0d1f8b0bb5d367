"""Shapes that nobody tuned: the shipped database has none of these models."""

# The hidden size and the MLP's width.
MODELS = {
    "Qwen3-1.7B": (2048, 6144),
    "Gemma-3-4B": (2560, 10240),
    "Qwen3-8B": (4096, 12288),
    "Mistral-Nemo": (5120, 14336),
    "Phi-4": (5120, 17920),
    "Gemma-3-27B": (5376, 21504),
}
# N and K of their up and down projections, with the largest last.
WEIGHTS = [each for sizes in MODELS.values() for each in (sizes[::-1], sizes)]
ROWS = {"decode": (1, 13, 47), "middle": (111, 333), "prefill": (1111, 3001)}
