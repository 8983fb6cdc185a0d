"""Run every benchmark, on an accelerator if JAX finds one, and keep the tables.

    python benchmarks/run_all.py [--megabytes 256] [--only NAME ...] [--out results/benchmarks.md]

Each runs in a process of its own. Those that need several hosts, and `headline` and `rework`,
use the CPU. Those that train need PERTURBAX_DATA, and are skipped without it.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

SIZED = "kernels", "memory", "speed", "codes", "overhead", "lossless", "replicas"
TRAINING = "detector", "healing", "headline", "restarts", "recoveries", "rework"
NAMES = *SIZED, "capture", "simulated", "planner", "safety", *TRAINING


def commands(name, megabytes):
    script = [sys.executable, str(Path(__file__).with_name(f"{name}.py"))]
    if name == "rework":
        return [[*script, "--model", model] for model in ("transformer", "embedding")]
    return [[*script, "--megabytes", str(megabytes)] if name in SIZED else script]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=256, help="of the state")
    parser.add_argument("--only", choices=NAMES, nargs="+", default=NAMES)
    parser.add_argument("--out", type=Path, default=Path("results/benchmarks.md"))
    args, failed = parser.parse_args(), []
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("w") as report:

        def show(text):
            for file in sys.stdout, report:
                print(text, end="", file=file, flush=True)

        for name in args.only:
            show(f"\n## {name}\n\n")
            if name in TRAINING and not os.environ.get("PERTURBAX_DATA"):
                show("Skipped: set PERTURBAX_DATA, as docs/benchmarks.md says.\n")
                continue
            for command in commands(name, args.megabytes):
                with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                    for line in process.stdout:
                        show(line)
                failed += [name] if process.returncode else []
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
