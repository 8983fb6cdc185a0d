"""Short scripts for the two ranks of the jobs in `test_pairs`. Each asserts what its rank sees."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import time
import types
from datetime import timedelta

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from disks import PACK, before_writes, no_space
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from runs import Killed
from states import assert_same_bits, normal

import perturbax as px
from perturbax.catalog import Writer
from perturbax.checkpoint import apply, delta, lossless, priority, random
from perturbax.cluster import JaxCoordinator
from perturbax.manager import _capturing, _engine, _owner


def main(script, folder):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    if script == "notice_with_an_early_handler":
        signal.signal(signal.SIGTERM, lambda *_: None)
    px.initialize()
    globals()[script](folder, jax.process_index())


def put(x, *spec):
    sharding = NamedSharding(Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y")), jax.P(*spec))
    return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index or ()])


def at(step):
    return {"w": put(np.full((4, 256), step, np.float32), "x")}


def own(state):
    return [[shard.data for shard in x.addressable_shards] for x in jax.tree.leaves(state)]


def meet():
    multihost_utils.sync_global_devices("a training step")


def mistakes(folder, rank):
    """The timeout is far longer than the test may take."""
    with Killed(folder / "run", full_every=100, timeout=3600) as manager:
        manager.save(1, at(1))
        if rank == 1:
            manager.save(2, at(2))
            meet()
        with pytest.raises(px.PeerError, match="step 2, in full, but rank 1 passed step 2 with"):
            manager.save(2 + rank, at(2), force=rank == 0)
        if rank == 0:
            meet()
        with pytest.raises(px.PeerError, match="saving step 100, but rank 1 .* step 101"):
            manager.save(100 + rank, at(100))
        with pytest.raises(px.InputError, match=r"Step 100 has NaN in state\['w'\]"):
            manager.save(100, {"w": put(np.repeat([[0], [np.nan]], 256, 1).astype("f4"), "x")})
        with pytest.raises(px.InputError, match=r"state\['own'\] has no majority .* `PerHost`"):
            manager.save(100, at(100) | {"own": np.int32(rank)})
        assert manager.restore(at(0))[1].step == 1
        if rank == 0:
            with pytest.raises(px.PeerError, match="Rank 1 has left the job"):
                manager.save(2, at(2), force=True)
    with pytest.raises(px.InputError, match="Pass the same settings on every rank"):
        Killed(folder / "run", full_every=100 + rank).restore(at(0))


def policies(folder, rank):
    """On the host, or on the devices where hosts must talk: the pure transforms' bits."""

    def state(step, mu=("x", "y")):
        w = normal(0, 16, 64) + normal(step, 16, 64) * np.linspace(0, 1, 16, dtype="f4")[:, None]
        return {"params": put(w, "x"), "mu": put(2 * w, *mu), "bias": put(w[0, :5])}

    cases = [
        (random(1 / 2), {}, "_OnHost"),
        (priority(1 / 4, reference="copy", blocks="row"), {}, "_OnHost"),
        (priority(1 / 4, reference="copy", scope="global"), {}, "_OnDevices"),
        (delta(8), {"mu": ("y", "x")}, "_OnHost"),
        (delta(8, fraction=1 / 2), {"mu": ("y", "x")}, "_OnDevices"),
    ]
    for n, (policy, specs, place) in enumerate(cases):
        states = [state(step, **specs) for step in range(3)]
        with Killed(folder / str(n), full_every=9, policy=policy, patch_every=1) as manager:
            for step, each in enumerate(states):
                manager.save(step, each)
            assert type(manager._engine._owner.capturing._prepared.patcher).__name__ == place
            restored, report = manager.restore(states[0])
        carry, expected = policy.init(states[0]), states[0]
        for each in states[1:]:
            carry, patch = policy.update(carry, each)
            expected = apply(expected, patch)
        assert report.source == "patches"
        assert_same_bits(own(restored), own(expected))


def per_host(folder, rank):
    def state(step, size=600):
        wave = np.sin(np.arange(size) * (step + rank / 7))
        mine = {"buffer": wave, "env": jax.numpy.asarray(wave), "size": step + rank}
        return at(step) | {"mine": px.PerHost(mine | {"key": jax.random.key(step + rank)})}

    def check(run, source, step, *, exact=False, **options):
        with Killed(folder / run, **options) as manager:
            restored, report = manager.restore(state(0), exact=exact)
        assert (report.source, report.step) == (source, step)
        assert_same_bits(restored["mine"], state(step)["mine"])

    def lose(lost):
        if rank == lost:
            shutil.rmtree(folder / "local" / os.environ["PERTURBAX_HOST"])
        meet()

    durable = {"full_every": 100, "policy": delta(2), "patch_every": 2}
    options = durable | {"local_dir": folder / "local"}
    for run, tolerate in ("coded", 1), ("bare", 0):
        with Killed(folder / run, tolerate=tolerate, **options) as manager:
            for step in range(1, 6):
                manager.save(step, state(step))
        check(run, "local", 5, tolerate=tolerate, **options)
        for lost in 1, 0:  # The first recovery must protect them again.
            lose(lost)
            # A partial recovery would give one rank those of another step.
            expected = ("checksums", 5) if tolerate else ("patches", 4)
            check(run, *expected, tolerate=tolerate, **options)
    check("coded", "full", 1, exact=True, **durable)

    with Killed(folder / "bad", full_every=1) as manager:
        for call in manager.restore, lambda x: manager.save(1, x):
            with pytest.raises(px.InputError, match=r"\[600\] on rank 0 but .*\[601\] on rank 1"):
                call(state(1, 600 + rank))
            with pytest.raises(px.InputError, match="lies on the devices of several ranks"):
                call(px.PerHost(at(1)))
        manager.save(1, state(1))


def metrics_and_asking(folder, rank):
    best = ocp.checkpoint_managers.BestN(get_metric_fn=lambda m: m["score"], n=1)
    with Killed(folder / "run", full_every=2, keep=best) as manager:
        for step, score in enumerate([1, 0, 9, 0, 3, 0, 2]):
            if rank == 0:  # Asking changes nothing for a `save` that follows.
                assert manager.should_save(step) == (step % 2 == 0)
            manager.save(step, at(step), metrics={"rank": rank})
            late = {"score": put(np.float32(score)), "each": put(np.arange(4) * step, ("x", "y"))}
            assert manager.save(step, at(step), metrics=late) == (step % 2 == 0)
    assert {x.step: x.metrics for x in px.history(folder / "run")} == {
        2: {"rank": 0, "score": 9, "each": [0, 2, 4, 6]},
        6: {"rank": 0, "score": 2, "each": [0, 6, 12, 18]},
    }


def notice_with_a_handler_and_two_managers(folder, rank):
    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
    with (
        Killed(folder / "a", full_every=10**6) as a,
        Killed(folder / "b", full_every=10**6) as b,
    ):
        for step in range(1, 5000):
            a.save(step, at(step))
            b.save(step, at(step))
            if a.should_stop and b.should_stop:
                break
            if (step, rank) == (3, 1):
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.01)
            meet()
        assert step < 4999 and heard == [1] * rank
        assert a.restore(at(0))[1].step == b.restore(at(0))[1].step == step


def a_data_worker_dies_of_the_notice(folder, rank):
    """Rank 1 leaves by an exception, while rank 0 waits for it in the next step."""
    options = {"full_every": 100, "local_dir": folder / "local", "snapshot_every": 1}
    with contextlib.suppress(ChildProcessError), px.Manager(folder / "run", **options) as manager:
        for step in 1, 2, 3:
            manager.save(step, at(step))
        manager.wait()
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        worker.start()
        meet()
        worker.terminate()
        worker.join()
        assert worker.exitcode == -signal.SIGTERM
        signal.signal(signal.SIGTERM, lambda *_: None)  # This script goes on after the notice.
        if rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
            raise ChildProcessError

        # As on an accelerator, it waits for its step only once it is inside the next `save`.
        def stuck(_):
            patched.undo()
            while manager.metrics["full/step"] < 3:
                time.sleep(0.01)

        with pytest.MonkeyPatch.context() as patched, pytest.raises(px.PeerError, match="has left"):
            patched.setattr(jax, "block_until_ready", stuck)
            manager.save(4, at(4))
    meet()
    state, report = Killed(folder / "run", full_every=100).restore(at(0))
    assert (report.step, report.source) == (3, "full")
    assert_same_bits(own(state), own(at(3)))


def a_chain_goes_on(folder, rank):
    """Rank 1 is late to hear of each commit. Both must still patch the same chain."""

    def state(step):
        return {"w": put(normal(0, 8, 512) + 0.1 * normal(step, 8, 512), "x")}

    options = {"full_every": 7, "policy": lossless(), "patch_every": 1, "keep": None}
    write_full = Writer.write_full
    Writer.write_full = lambda *a, **k: (write_full(*a, **k), time.sleep(0.05 * rank))[0]
    before_writes(PACK, lambda: time.sleep(0.05))
    for last, local in (10, None), (17, folder / "local"), (19, folder / "local"), (27, None):
        with Killed(folder / "run", local_dir=local, **options) as manager:
            for step in range(manager.restore(state(0))[1].step + 1, last + 1):
                manager.save(step, state(step))
        for each in px.history(folder / "run"):
            found = px.load(folder / "run", state(0), step=each.step)[0]
            assert_same_bits(own(found), own(state(each.step)))
        assert each.step == last
    assert [x.step for x in px.history(folder / "run") if x.kind == "full"] == [1, 7, 14, 21]


def automatic_intervals(folder, rank):
    """Rank 1's clock runs fast, and its storage is slow."""
    clock, talks, decide = time.monotonic, [], JaxCoordinator.decide
    for module in _capturing, _engine, _owner:
        module.time = types.SimpleNamespace(
            **vars(time) | {"monotonic": lambda: (1 + 2 * rank) * clock()}
        )
    before_writes(PACK, lambda: time.sleep(0.2 * rank))

    def counting(self, *args):
        if args[0].endswith("meetings"):
            talks.append(step)
        return decide(self, *args)

    options = {"policy": delta(2), "local_dir": folder / "local", "max_overhead": 0.05}
    with Killed(folder / "run", mtbf="30s", **options) as manager:
        manager.restore(at(0))
        JaxCoordinator.decide, saved, step = counting, [], 0
        while len(saved) < 6:
            step += 1
            if rank == 0:
                manager.should_save(step)
            saved += [step] * manager.save(step, at(step))
            meet()
        multihost_utils.assert_equal(np.array([*saved, manager.metrics["plan/full_every"]]))
        assert len(set(talks)) < step / 2
        state, report = manager.restore(at(0))
    assert report.step == step
    assert_same_bits(own(state), own(at(step)))


def endings(folder, rank):
    """However each rank leaves, the last step that all had is saved."""
    with px.Manager(folder / "behind") as manager:
        for step in range(1, 30):
            manager.save(step, state := at(step))
            time.sleep(0.3 * (rank == 1 and step == 20))
    with px.Manager(folder / "lingers", full_every=100) as manager:
        for step in 1, 2, 3:
            manager.save(step, state := at(step))
        while rank == 0 and manager.metrics["full/step"] < 3:  # Rank 1 need not wait for it.
            time.sleep(0.01)
    errors = KeyboardInterrupt, px.PeerError
    with pytest.raises(errors[rank]), px.Manager(folder / "fails", full_every=100) as manager:
        for step in 1, 2, 3:
            manager.save(step, state := at(step))
        if rank == 0:
            raise KeyboardInterrupt
        while manager.metrics["full/step"] < 3:  # As if it were stuck in the next step.
            time.sleep(0.01)
        manager.save(4, at(4))
    for run, step in ("behind", 29), ("lingers", 3), ("fails", 3):
        found, report = px.load(folder / run, state)
        assert report.step == step
        assert_same_bits(own(found), own(at(step)))


def saving_goes_on(folder, rank):
    """After the step's number jumps, and after a phase of quick steps."""
    state = at(0)
    with px.Manager(folder / "run", full_every=timedelta(seconds=0.2)) as manager:
        for step in [0, *range(10**6, 10**6 + 5000)]:
            manager.save(step, state)
        num_saved = 0
        for step in range(2 * 10**6, 2 * 10**6 + 400):
            time.sleep(0.05)
            if (num_saved := num_saved + manager.save(step, state)) == 3:
                break
    assert num_saved == 3


def a_failed_write_is_tried_again(folder, rank):
    failures = [no_space] * rank
    with px.Manager(folder / "run", full_every=10) as manager:
        manager.save(1, at(1))
        manager.wait()
        before_writes(PACK, lambda: failures and failures.pop()())
        manager.save(10, at(10))
        with pytest.raises(px.StorageError, match="No space"):
            manager.wait()
        assert manager.save(11, at(11))
    assert [each.step for each in px.history(folder / "run")] == [1, 11]


def notice_beside_orbax(folder, rank):
    """Orbax hears it too, though JAX has one count of steps for both."""
    options = ocp.CheckpointManagerOptions(save_interval_steps=10**6)
    signal.signal(signal.SIGTERM, lambda *_: None)
    with (
        ocp.CheckpointManager(folder / "plain", options=options) as plain,
        px.Manager(folder / "run", full_every=10**6) as manager,
    ):
        for step in range(5001, 6000):
            meet()
            time.sleep(0.05)
            if (step, rank) == (5003, 1):
                os.kill(os.getpid(), signal.SIGTERM)
            manager.save(step, at(step))
            plain.save(step, args=ocp.args.StandardSave(at(step)))
            if plain.reached_preemption(step):
                break
        assert manager.should_stop and step < 5999


notice_with_an_early_handler = notice_beside_orbax  # `main` sets it, before JAX sets its own.


def in_one_job(folder, rank):
    for script in endings, saving_goes_on, a_failed_write_is_tried_again:
        script(folder / script.__name__, rank)
