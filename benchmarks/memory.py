"""Device memory that a Manager needs besides the state, as a share of one device's state.

    python benchmarks/memory.py [--megabytes 256]

Before each program that a full checkpoint and two patches run, the device's live buffers are added
to what XLA's memory analysis says the program needs: temporaries, and outputs that reuse no input.
"""

import argparse
import time

import common
import jax
import orbax.checkpoint as ocp

from perturbax.checkpoint import _choose, _coding, _copying, delta, priority
from perturbax.manager import _capturing

POLICIES = {
    "No policy, or any on the host": None,
    "delta(2, offload=False)": delta(2, offload=False),
    "priority(1/8, offload=False)": priority(1 / 8, offload=False),
}
needs, peaks = {}, []


def live_bytes():
    """What the first device holds. Views of one buffer count once."""
    arrays = (x for x in jax.live_arrays() if x.sharding.memory_kind == "device")
    shards = (s.data for x in arrays for s in x.addressable_shards if s.device == jax.devices()[0])
    return sum({x.unsafe_buffer_pointer(): x.nbytes for x in shards}.values())


def watched(program, call=lambda program, *args: program(*args)):
    """`program`, jitted or compiled, which notes the memory that each of its calls needs."""

    def run(*args):
        key = program, str(jax.tree.map(lambda x: getattr(x, "shape", x), args))
        if key not in needs:
            compiled = program.lower(*args).compile() if hasattr(program, "lower") else program
            found = compiled.memory_analysis()
            fresh = found.output_size_in_bytes - found.alias_size_in_bytes
            needs[key] = found.temp_size_in_bytes + fresh
        peaks.append(live_bytes() + needs[key])
        return call(program, *args)

    return run


def rows(state):
    own = sum(x.addressable_data(0).nbytes for x in state.values())
    before = live_bytes()

    def shares(*amounts):
        return [f"{max(amount - before, 0) / own:.1%}" for amount in amounts]

    with common.scratch() as folder, ocp.CheckpointManager(folder) as plain:
        plain.save(0, args=ocp.args.StandardSave(state))
        writing = live_bytes()
        plain.wait_until_finished()
        yield ["Orbax (live buffers only)", *shares(live_bytes(), writing)]
    for name, policy in POLICIES.items():
        peaks.clear()
        options = {"policy": policy, "patch_every": 1} if policy else {}
        with common.scratch() as folder, common.Killed(folder, full_every=9, **options) as manager:
            for step in range(3):
                manager.save(step, state)
                manager.wait()
                time.sleep(0.1)  # For the writing thread to let go of the patch.
            yield [name, *shares(live_bytes(), max(peaks))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=256)
    megabytes, mesh = parser.parse_args().megabytes, common.start()
    makers = [(_copying, name) for name in ("rememberer", "surveyor", "packer")]
    for module, name in [*makers, (_coding, "coder")]:
        make = getattr(module, name)
        setattr(module, name, lambda *args, make=make: watched(make(*args)))
    _choose._highest, call = watched(_choose._highest), jax.stages.Compiled.__call__
    jax.stages.Compiled.__call__ = lambda program, *args: watched(program, call)(*args)
    _capturing._MOST_SEARCHED_ON_HOST = 0  # So that the first save searches on the devices too.
    for num_leaves in 64, 1:
        header = [f"{megabytes} MB in {num_leaves}", "Between saves", "Peak"]
        common.table(header, rows(common.make_state(mesh, megabytes, num_leaves)))


if __name__ == "__main__":
    main()
