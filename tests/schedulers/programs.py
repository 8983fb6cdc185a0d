"""Finding the schedulers' programs, and waiting for what they do."""

import os
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
INSTALLED = ROOT / ".venv-cluster"  # What `make cluster` fetches from conda-forge.
PATIENCE = 300  # Seconds. Only a failing test waits this long.


def search_path(*first):
    """A PATH with these folders, this Python's, and the system's."""
    folders = [*first, Path(sys.executable).parent, os.environ["PATH"], "/usr/sbin"]
    return os.pathsep.join(map(str, folders))


def until(condition, what):
    """The first true result of `condition`."""
    end = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < end, f"Waited in vain for {what}."
        time.sleep(0.25)
    return result
