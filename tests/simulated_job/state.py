"""A state of 1,000 leaves on devices that do not exist, and the true value of each shard."""

import dataclasses
import functools

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from perturbax.layout.leaves import describe
from perturbax.state import StateLayout

DEVICES_PER_HOST, NUM_PARAMETERS = 8, 332
DRIFT = 0.01  # The most that a value moves in one step.
_PRIME = 65_521


@dataclasses.dataclass(eq=False)
class Device:
    id: int
    process_index: int
    platform = device_kind = "simulated"
    client = None


class State:
    """Parameters, Adam's two moments, and four counters. Each shard of the former is 1 KiB.

    Of nine parameters, seven are split over all devices, one over the devices of each host, and
    one is on every device whole.
    """

    def __init__(self, num_hosts):
        self.num_hosts, count = num_hosts, num_hosts * DEVICES_PER_HOST
        self.devices = [Device(n, n // DEVICES_PER_HOST) for n in range(count)]
        mesh = Mesh(np.array(self.devices).reshape(num_hosts, -1), ("data", "model"))

        def leaf(shape, *spec, dtype=np.float32):
            return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, jax.P(*spec)))

        kinds = [leaf((n * count, 256 // n), ("data", "model")) for n in (1, 4, 16)]
        kinds += [leaf((n * num_hosts, 2048 // n), "data", "model") for n in (2, 8, 32)]
        kinds += [leaf((2048 // 16, 16 * num_hosts), "model", "data")]
        kinds += [leaf((2048,), "model"), leaf((256,))]
        params = {f"layer{n:03d}": kinds[n % len(kinds)] for n in range(NUM_PARAMETERS)}
        counter = leaf((), dtype=np.int32)
        self.tree = {
            "params": params,
            "opt_state": {"mu": params, "nu": params, "count": counter},
            "step": counter,
            "tokens": counter,
            "key": leaf((2,), dtype=np.uint32),
        }

    def layout(self, rank):
        return StateLayout.of(
            jax.tree.structure(self.tree), describe(self.tree), rank, self.num_hosts
        )


@functools.cache
def pool(step):
    """The numbers of which each shard at `step` is a run."""
    start, speed = np.random.default_rng(0).random((2, _PRIME + 256), np.float32)
    return 1 + start + np.float32(DRIFT * step) * (2 * speed - 1)


def true_values(step, i, leaf, box):
    """The shard of leaf `i` that lies in `box`. It may be a view of shared memory."""
    if leaf.data_dtype != "float32":
        return np.full(leaf.shard_shape, step + i, leaf.numbers)
    return np.ndarray(leaf.shard_shape, np.float32, pool(step), hash((i, box)) % _PRIME * 4)


def extra_of(rank, step):
    return {"file": f"part-{rank:05d}", "row": 1000 * step + rank}


def host_of(rank):
    return f"host-{rank:05d}"


class Checksums:
    """Those of replicas that agree."""

    prefers_devices = True

    def __init__(self, _layout, families, _compiler):
        self._families = families

    def compute(self, _values, *, on_devices):
        return [np.ones((len(x.own), len(x.leaves)), np.uint64) for x in self._families]


class FiniteCheck:
    """The devices search the state, and find it finite."""

    is_compiled, on_host = True, ()

    def __init__(self, _leaves, _compiler):
        pass

    def start_on_devices(self, _values):
        return dict


class Capturer:
    """Copies what the devices would hold at `step`."""

    step = unused = 0

    def copy(self, layout, order, _values):
        return [
            {box: true_values(self.step, i, leaf, box).copy() for box, _, _ in boxes}
            for i, (leaf, boxes) in enumerate(zip(layout.schema.leaves, order, strict=True))
        ]

    def release(self):
        pass
