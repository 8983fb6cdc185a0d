"""How much larger than the true one an optimizer's next update is after a recovery from patches.

    python benchmarks/safety.py [--bits 2] [NAME ...]

Each optimizer trains with dense and with rare gradients, with a second decay of 0.95 and of 0.999,
in float32 and in bfloat16. The figure is the worst of three patches, 20 steps apart.
"""

import argparse
import itertools
import sys
from pathlib import Path

import common
import jax

from perturbax.checkpoint import delta
from perturbax.checkpoint.block_map import map_blocks
from perturbax.checkpoint.policy import settings_of

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import optimizers

SETTINGS = list(itertools.product(optimizers.DTYPES, optimizers.DECAYS))


def row(name, policy):
    cells = []
    for dtype, b2 in SETTINGS:
        for _, states, following in optimizers.trial(name, b2, dtype):
            growth = optimizers.growth(policy, states, following)
            cells.append("diverges" if growth is None else f"{growth:.2f}")
    blocks = map_blocks(settings_of(policy), states[optimizers.WARM_UP])
    return [name, *cells, "" if blocks.pools else "yes"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=2)
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    header = [f"{dtype}, {b2}, {kind}" for dtype, b2 in SETTINGS for kind in optimizers.RATES]
    names = args.names or optimizers.optimizers(optimizers.DECAYS[0])
    rows = (row(name, delta(args.bits)) for name in names)
    common.table(["Optimizer", *header, "Kept exactly"], rows)


if __name__ == "__main__":
    main()
