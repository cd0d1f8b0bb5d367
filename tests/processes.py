"""Runs Python in another process."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env={**os.environ, **environment}, cwd=ROOT, capture_output=True, text=True
    )


def output_of(*arguments, **environment):
    result = python(*arguments, **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
