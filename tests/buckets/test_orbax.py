"""What plain Orbax makes of a run in a bucket."""

import orbax.checkpoint as ocp
import pytest
from buckets.runs import copy, frozen, save
from disks import PACK
from orbax.checkpoint import v1
from runs import assert_loads, manager
from states import assert_same_bits, make_mesh, small


def assert_orbax_sees(root, steps, holding=None):
    """It lists just these steps. `holding` maps some to the step of the state that they hold."""
    import gcsfs

    for each in gcsfs.GCSFileSystem._cache.values():  # As in a new process: it keeps listings.
        each.invalidate_cache()
    options = ocp.CheckpointManagerOptions(read_only=True)
    with ocp.CheckpointManager(root, options=options) as plain:
        assert (sorted(plain.all_steps()), plain.latest_step()) == (steps, steps[-1])
        for step, value in (holding or {}).items():
            state = plain.restore(step, args=ocp.args.StandardRestore(small(0)))
            assert_same_bits(state, small(value))


def test_a_downloaded_checkpoint_opens(root, tmp_path):
    state = small(7, make_mesh())
    with manager(root) as writer:
        writer.save(7, state)
    copy(root, folder := tmp_path / "downloaded")
    with ocp.CheckpointManager(folder) as plain:
        assert plain.latest_step() == 7
        assert_same_bits(plain.restore(7, args=ocp.args.StandardRestore(state)), state)
    assert_same_bits(v1.load(folder / "7", state, checkpointable_name="default"), state)


def test_orbax_sees_only_finished_and_live_steps(root, gcs):
    with manager(root, keep=3) as writer:
        writer.save(10, small(10))
        writer.wait()
        with frozen(lambda: writer.save(20, small(20)), PACK):
            assert_orbax_sees(root, [10])
        writer.wait()
        with frozen(lambda: writer.save(30, small(30)), "30/default/manifest.ocdbt"):
            assert_orbax_sees(root, [10, 20])
    assert_orbax_sees(root, [10, 20, 30])
    with pytest.warns(UserWarning, match="rolls the run back"):
        save(root, [20], start=10, offset=100, keep=3)
    assert_orbax_sees(root, [10, 20], {20: 120})


def test_orbax_and_a_manager_take_turns_in_the_bucket(root, gcs):
    with ocp.CheckpointManager(root) as plain:
        plain.save(5, args=ocp.args.StandardSave(small(5)))
    assert_loads(root, 5)
    save(root, [6])
    assert_orbax_sees(root, [5, 6], {6: 6})
    with ocp.CheckpointManager(root) as plain:
        plain.save(7, args=ocp.args.StandardSave(small(7)))
    assert_loads(root, 7)


@pytest.mark.parametrize("file", ["default/manifest.ocdbt", "commit_success.txt"])
def test_a_job_frozen_while_showing_a_step_that_then_goes_leaves_nothing(root, store, gcs, file):
    with manager(root) as old, frozen(lambda: old.save(10, small(10)), f"10/{file}"):
        save(root, [20], keep=1)
    assert not store.files("10/")


def test_a_late_file_of_an_abandoned_step_does_not_get_into_the_next_view(root, store, gcs):
    save(root, [10, 20])
    late = {key: store.read(key) for key in ["20/default/manifest.ocdbt", "20/commit_success.txt"]}
    with pytest.warns(UserWarning, match="rolls the run back"):
        save(root, [15], start=10)
    for key, data in late.items():
        store.write(key, data)
    save(root, [20], offset=100, keep=2)
    assert_orbax_sees(root, [10, 20], {20: 120})


def test_a_job_frozen_while_hiding_a_step_does_no_lasting_harm(root, gcs):
    save(root, [10])
    with manager(root, keep=1) as old:
        old.restore(small(0))
        hiding = frozen(lambda: old.save(20, small(20)), "10/default/_sharding", "delete")
        with hiding, pytest.warns(UserWarning, match="rolls the run back"):
            save(root, [10], start=20, offset=100)
    assert_loads(root, 10, offset=100)
    save(root, [11], offset=100)
    assert_orbax_sees(root, [10, 11], {10: 110})
