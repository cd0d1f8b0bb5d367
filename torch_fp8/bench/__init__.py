"""The profiler behind torch_fp8-bench."""
