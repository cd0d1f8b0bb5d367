"""Finding, storing and inspecting the best configuration for each problem."""
