"""Run many seeds of the engine's simulation, or replay one event by event.

    python benchmarks/engine.py [--seeds 100000] [--first 0] [--minutes 60]
    python benchmarks/engine.py --replay SEED

Each seed is a run of up to three jobs, with faults at any boundary: see tests/schedule/simulation.
The exit status is 1 if any seed breaks a promise.
"""

import argparse
import collections
import gc
import math
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from schedule.simulation import simulate


def run_seeds(seeds, seconds):
    """Returns whether all kept the promises."""
    counts, failures, num_run = collections.Counter(), collections.Counter(), 0
    gc.freeze()  # Or else each collection goes through all of JAX.
    start, cpu = time.monotonic(), time.process_time()
    for seed in seeds:
        if time.monotonic() - start > seconds:
            break
        num_run += 1
        try:
            counts.update(simulate(seed))
        except Exception as error:
            kind = str(error).partition(":")[0]
            failures[kind] += 1
            if failures[kind] <= 3:
                print(f"Seed {seed}: {error!r}", flush=True)
    each = 1000 * (time.process_time() - cpu) / num_run
    print(f"{num_run:,} seeds from {seeds[0]:,} on, at {each:.1f} ms of processor time each.")
    print(", ".join(f"{kind}: {count:,}" for kind, count in sorted(counts.items())))
    print(f"Failed: {dict(failures) or 'none'}.")
    return not failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=math.inf, help="after which to stop")
    parser.add_argument("--replay", type=int, metavar="SEED")
    args = parser.parse_args()
    if args.replay is not None:
        simulate(args.replay, trace=print)
    elif not run_seeds(range(args.first, args.first + args.seeds), 60 * args.minutes):
        sys.exit(1)


if __name__ == "__main__":
    main()
