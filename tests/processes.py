"""Runs Python in another process."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    # This run's options are not for a pytest that a test starts.
    environment = {**os.environ, "PYTEST_ADDOPTS": "", **environment}
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


def output_of(*arguments, **environment):
    result = python(*arguments, **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
