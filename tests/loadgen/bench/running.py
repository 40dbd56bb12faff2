"""Runs a benchmark as a user would."""

import json
import subprocess
import sys


def bench(*flags):
    command = [sys.executable, "-m", "loadgen", "bench", *flags, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)
