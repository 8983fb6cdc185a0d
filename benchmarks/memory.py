"""Device memory that a policy needs besides the state, as a share of it.

    python benchmarks/memory.py

The carry and the patch are measured as they are. Temporaries are the largest that any one of an
update's compiled programs needs, by XLA's memory analysis, on all devices at once. Orbax keeps
nothing on the device.
"""

import common
import jax
import numpy as np
from speed import make_state

import perturbax as px
from perturbax.checkpoint import _choose, _kernels

POLICIES = {
    "priority(1/8)": px.checkpoint.priority(1 / 8),
    'priority(1/8, reference="copy")': px.checkpoint.priority(1 / 8, reference="copy"),
    "delta(2)": px.checkpoint.delta(2),
    "delta(2, offload=True)": px.checkpoint.delta(2, offload=True),
}
temporaries = {}


def watched(program):
    def run(*args):
        if program not in temporaries:
            temporaries[program] = (
                program.lower(*args).compile().memory_analysis().temp_size_in_bytes
            )
        return program(*args)

    return run


def device_bytes(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree) if x.sharding.memory_kind == "device")


def row(name, policy, state, mesh):
    temporaries.clear()
    carry, patch = policy.update(policy.init(state), state, donate=True)
    # A ranking's scores, four bytes a block, live from one program to the next.
    scores = 4 * sum(chosen.size for chosen in patch.chosen if chosen is not None)
    parts = np.array([device_bytes(carry), mesh.size * max(temporaries.values()) + scores])
    shares = [*parts, parts.sum(), device_bytes(patch)] / np.float64(device_bytes(state))
    return [name, *(f"{share:.1%}" for share in shares)]


def main():
    mesh = common.start()
    for name in "rememberer", "scorer", "packer":
        make = getattr(_kernels, name)
        setattr(_kernels, name, lambda *args, make=make: watched(make(*args)))
    _choose.highest = watched(_choose.highest)
    for megabytes, num_leaves in (256, 64), (256, 1):
        state = make_state(mesh, megabytes, num_leaves)
        header = [f"{megabytes} MB in {num_leaves}", "Carry", "Temporaries", "Both", "Patch"]
        common.table(header, (row(*item, state, mesh) for item in POLICIES.items()))


if __name__ == "__main__":
    main()
