"""examples/flax_linen.py, slow enough for a test to interfere, and saying how far it has come.

Beside the run's directory, it keeps `step-RANK` up to date, is slow while there is a file `slow`,
and fails while there is a file `bug` or `diverged`. It takes a snapshot at every step and not by
the clock, so that what a recovery may lose does not depend on the machine.
"""

import functools
import os
import runpy
import sys
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "flax_linen.py"


def follow(progress):
    folder = Path(sys.argv[1]).parent
    draft = folder / f"draft-{jax.process_index()}"
    draft.write_text(f"{progress.step} {os.uname().nodename} {os.getpid()}")
    draft.replace(folder / f"step-{jax.process_index()}")
    if (folder / "bug").exists():
        raise ZeroDivisionError("A bug in the script")
    if (folder / "diverged").exists():
        os._exit(px.errors.DIVERGED_STATUS)
    time.sleep(0.5 * (folder / "slow").exists())


if __name__ == "__main__":
    import jax

    import perturbax as px
    from perturbax.manager import observe_saves

    px.Manager = functools.partial(px.Manager, snapshot_every=1)
    observe_saves(lambda: follow)
    runpy.run_path(str(EXAMPLE))
