"""Reading and writing FP8 checkpoints."""
