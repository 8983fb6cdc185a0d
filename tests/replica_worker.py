"""For `test_replica_job`: three ranks with two devices each, which assert what they see."""

import os
import shutil

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from runs import Killed
from states import assert_same_bits, flip, normal

import perturbax as px
from perturbax.checkpoint import delta, lossless
from perturbax.cluster import Link
from perturbax.health._checksums import Checksums


def main(folder):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    px.initialize()
    for scenario in every_level, a_policy_on_the_devices, numpy_leaves, refusals:
        scenario(folder / scenario.__name__, jax.process_index())


def put(x, *spec):
    sharding = NamedSharding(Mesh(np.reshape(jax.devices(), (3, 2)), ("x", "y")), jax.P(*spec))
    return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index or ()])


def at(step):
    """Each rank has one copy of each shard of "w", and both of one shard of "pair"."""
    w = normal(0, 12, 64) + np.float32(0.1) * normal(step, 12, 64)
    small = {"step": put(np.int32(step)), "pair": put(w[:, :16], "x")}
    return {"w": put(w, "y"), "all": put(2 * w)} | small


def spoil(state, rank):
    """Every device of that rank is wrong, so it has no good copy of its own."""
    ids = [device.id for device in jax.local_devices(rank)]
    return state | {name: flip(state[name], *ids, bit=22) for name in ("w", "all", "step")}


def own(state):
    return [[shard.data for shard in x.addressable_shards] for x in jax.tree.leaves(state)]


def every_level(folder, rank):
    """Each rank in turn is the odd one, so it is at some time the writer or keeper of any shard."""
    durable = {"full_every": 3, "policy": lossless(), "patch_every": 1, "keep": None}
    for odd in range(3):
        Checksums.prefers_devices = odd != 1 or rank == 0  # All must be ready, or none uses them.
        run, first = folder / str(odd), jax.local_devices(odd)[0].id
        said = (
            rf"state\['w'\] differs on device {first} \(rank {odd} on host-{odd}\) from the other 2"
        )
        with Killed(run, local_dir=folder / "local", **durable) as manager:
            with pytest.warns(UserWarning, match=said):
                for step in 0, 1:
                    manager.save(step, spoil(at(step), odd))
            manager.wait()
            if rank == (odd + 1) % 3:
                shutil.rmtree(folder / "local" / os.environ["PERTURBAX_HOST"])
            multihost_utils.sync_global_devices("a host is lost")
            restored, report = manager.restore(at(0))
        assert (report.source, report.step) == ("checksums", 1), report
        assert_same_bits(own(restored), own(at(1)))
        for step in 0, 1:
            assert_same_bits(own(px.load(run, at(0), step=step)[0]), own(at(step)))


def a_policy_on_the_devices(folder, _):
    options = {"full_every": 9, "policy": delta(8, offload=False), "patch_every": 1}
    with Killed(folder / "sound", **options) as a, Killed(folder / "bad", **options) as b:
        with pytest.warns(UserWarning, match="The majority's copy is saved"):
            for step in 0, 1:
                a.save(step, {"w": at(step)["w"]})
                b.save(step, {"w": spoil(at(step), 0)["w"]})
        assert_same_bits(*(own(x.restore({"w": at(0)["w"]})[0]) for x in (a, b)))


def numpy_leaves(folder, rank):
    """Each process has its own copy of these, and any level may be the one that saves it."""
    options = {"full_every": 9, "policy": lossless(), "patch_every": 2, "local_dir": folder / "l"}

    def state(step, odd=None):
        return {"cursor": np.full(3, step + 50 * (rank == odd)), "count": step + (rank == odd)}

    with Killed(folder / "run", **options) as manager:
        for step in 1, 2, 3:
            with pytest.warns(UserWarning, match=rf"\['cursor'\] differs on rank {step - 1} on"):
                manager.save(step, state(step, odd=step - 1))
        with pytest.raises(px.InputError, match="no majority .* put it in a `PerHost`"):
            manager.save(5, state(5 + rank))
        assert_same_bits(manager.restore(state(0))[0], state(3))
    for step in 1, 2:
        assert_same_bits(px.load(folder / "run", state(0), step=step)[0], state(step))


def refusals(folder, rank):
    local = jax.NamedSharding(Mesh(np.array(jax.local_devices()), ("d",)), jax.P())
    mine = {"own": px.PerHost(jax.device_put(np.full(99, rank), local)), "numpy": np.ones(3)}
    with Killed(folder / "a", full_every=1, on_replica_mismatch="raise") as manager:
        manager.save(1, at(1) | mine | {"local": jax.device_put(np.ones(99), local)})
        bad = flip(at(2)["pair"], jax.local_devices(2)[1].id)
        with pytest.raises(px.ReplicaError, match=r"state\['pair'\] has no majority .* host-2"):
            manager.save(2, at(2) | {"pair": bad})
    # With a policy on the devices, the odd rank needs the good copy even of what it does not write.
    options = {"full_every": 1, "policy": delta(8, offload=False), "patch_every": 1}
    options["on_replica_mismatch"] = "warn"
    with Killed(folder / "b", **options) as manager, pytest.MonkeyPatch.context() as patch:

        def refuse(*_):
            raise px.PeerError("The connection was refused.")

        if rank == 1:
            patch.setattr(Link, "fetch", lambda _, parts, *rest: list(parts) and refuse())
        manager.save(1, at(1))
        with pytest.raises(px.ReplicaError, match="Nothing was saved, because the good copy is on"):
            manager.save(2, spoil(at(2), 1))
        # Where all differ, as programs may mean them to, none is the good one.
        values = flip(at(3)["all"], *(x.id for x in jax.local_devices(1)), bit=1)
        values = flip(values, *(x.id for x in jax.local_devices(2)), bit=2)
        patch.setattr(Link, "fetch", lambda _, parts, *rest: rank == 1 and refuse())
        with pytest.warns(UserWarning, match="Any of the copies may be saved"):
            manager.save(3, at(3) | {"all": values})
    assert [[x.step for x in px.history(folder / run)] for run in "ab"] == [[1], [1, 3]]
