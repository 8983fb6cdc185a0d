"""What the two ranks of the job in `test_load` do. Each asserts what it sees."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
from pair_worker import meet, own, put
from safetensors.numpy import save_file
from states import assert_same_bits, normal

import perturbax as px


def main(folder):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    px.initialize()
    loading(folder / "run", jax.process_index())
    safetensors_by_rows_and_by_columns(folder, jax.process_index())
    a_changed_state_from_snapshots(folder, jax.process_index())
    a_mixture_never_comes_back_as_exact(folder, jax.process_index())


def loading(run, rank):
    def at(step, *spec):
        buffer = px.PerHost(np.full(3, step + 10 * rank))
        return {"w": put(normal(step, 8, 256), *spec), "buffer": buffer, "act": jax.nn.relu}

    with px.Manager(run, full_every=1) as manager:
        for step in 1, 2:
            manager.save(step, at(step, "x"), extra=rank)
        manager.wait()
        if rank == 1:  # It waits for nobody.
            state, report = px.load(run, {"w": jnp.zeros((8, 256))})
            assert_same_bits(state["w"], normal(2, 8, 256))
            assert (report.extra, report.extras) == (1, (0, 1))
            assert px.load(run)[0]["buffer"]["per_host"][:, 0].tolist() == [2, 12]
        state, _ = px.load(run, at(0, "y", "x"))
        assert_same_bits(own(state["w"]), own(at(2, "y", "x")["w"]))
        assert state["buffer"].value[0] == 2 + 10 * rank and state["act"] is jax.nn.relu
        with pytest.raises(px.InputError, match="pass the same arguments"):
            px.load(run, at(0, "x"), step=1 + rank)
    meet()
    if rank == 1:  # Rank 0 reads nothing of this file, and yet must go back with rank 1.
        (pack,) = run.glob("2/default/ocdbt.process_1/*/d/*")
        pack.write_bytes(bytes(pack.stat().st_size))
    meet()
    with pytest.warns(px.DamageWarning, match="Loaded step 1"):
        state, _ = px.load(run, {"w": at(0, "x")["w"]})
    assert_same_bits(own(state["w"]), own(at(1, "x")["w"]))


def safetensors_by_rows_and_by_columns(folder, rank):
    if rank == 0:
        save_file({"w": normal(1, 8, 256)}, folder / "model.safetensors")
    meet()
    for spec in ("x",), ("y", "x"):
        state, _ = px.load(folder / "model.safetensors", {"w": put(normal(0, 8, 256), *spec)})
        assert_same_bits(own(state["w"]), own(put(normal(1, 8, 256), *spec)))


def a_changed_state_from_snapshots(folder, rank):
    def at(step):
        return {name: put(normal(step + n, 8, 256), "x") for n, name in enumerate("aw")}

    def changed(values):
        return {"new": put(np.ones(4, np.float32), "x"), "w": put(values.astype("f2"), "x")}

    for tolerate, source in (1, "checksums"), (0, "partial"):
        run, local = folder / source, folder / f"local-{source}-{rank}"
        options = {"full_every": 100, "patch_every": 50, "policy": px.checkpoint.delta(2)}
        options |= {"local_dir": local, "tolerate": tolerate}
        with runs.Killed(run, **options) as manager:
            manager.save(1, at(1))
            manager.save(45, at(2))
        if rank == 1:
            shutil.rmtree(local)
        meet()
        expected = normal(3, 8, 256)
        if source == "partial":
            expected[4:] = normal(2, 8, 256)[4:]
            options["patch_every"] = 1  # Or else the exact step 1 is near enough.
        with runs.Killed(run, **options) as manager:
            allow = {"allow_cast": True, "allow_missing": True, "allow_unused": True}
            state, report = manager.restore(changed(0 * expected), **allow)
            assert (report.step, report.source, report.unused) == (45, source, ("['a']",))
            assert_same_bits(own(state), own(changed(expected)))
            # The snapshots still hold the state as it was saved.
            assert_same_bits(own(manager.restore(at(0))[0]["w"]), own(put(expected, "x")))


def a_mixture_never_comes_back_as_exact(folder, rank):
    def at(step):
        return {"w": put(normal(step, 8, 256), "x")}

    run, local = folder / "mixed", folder / f"local-mixed-{rank}"
    options = {"full_every": 100, "policy": px.checkpoint.delta(2), "local_dir": local}
    with runs.Killed(run, patch_every=50, tolerate=0, **options) as manager:
        manager.save(1, at(1))
        manager.save(45, at(45))
    if rank == 1:
        shutil.rmtree(local)
    meet()
    for _ in range(2):  # Each job ends before its first save.
        with runs.Killed(run, patch_every=1, **options) as manager:
            _, report = manager.restore(at(0))
            assert (report.step, report.source, report.exact) == (45, "partial", False)
    with runs.Killed(run, patch_every=1, **options) as manager:
        state, report = manager.restore(at(0), exact=True)
        assert report.step == 1
        assert_same_bits(own(state), own(at(1)))
