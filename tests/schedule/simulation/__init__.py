"""Several ranks' engines in one thread, with a failure at any boundary. A seed replays exactly.

The decisions are the real ones: `advance`, `decide`, `Gate`, `History`, `judge_saves`, and
recovery's `list_options` and `choose`. The threads, the coordinator, storage, the clock and the
planner are models. A state is a token, and a patch restores rightly only if the references that
made it were those of its parent.

    kernel     the clock, and processes that wait for it or for each other
    scenario   what a seed draws: the settings, the script's calls, and the faults
    rank       one rank's engine: its loop, the owner of its `Run`, and its summons
    workers    one rank's meetings, captures and writes
    job        all ranks from their start to their end, and their recoveries
    storage    the directory and the snapshots
    promises   what must hold, whatever happens
"""

from schedule.simulation.job import simulate
from schedule.simulation.promises import BrokenPromiseError
from schedule.simulation.scenario import Core

__all__ = ["BrokenPromiseError", "Core", "simulate"]
