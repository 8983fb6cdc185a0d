"""A `Checkpointer`'s directory is Orbax's too, and people and other programs change it."""

import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as older
import pytest
from fixtures.make_checkpointer import batches, items, json_context
from orbax.checkpoint import v1 as ocp
from states import assert_same_bits, small

import perturbax as px

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")
FIXTURES = Path(__file__).parents[1] / "fixtures"


def steps(checkpointer):
    return [each.step for each in checkpointer.checkpoints]


def folders(directory):
    return sorted(int(path.name) for path in directory.glob("[0-9]*"))


def save(checkpointer, step):
    labels = {"metrics": {"n": step}, "custom_metadata": {"at": step}}
    assert checkpointer.save_checkpointables(step, items(step), force=True, **labels)


def assert_holds(checkpointer, step):
    expected = items(step)
    loaded = checkpointer.load_checkpointables(step, dict.fromkeys(expected) | {"data": batches()})
    assert next(loaded.pop("data")) == next(expected.pop("data")) == step
    assert loaded.pop("config") == expected.pop("config")
    assert_same_bits(loaded, expected)
    found = checkpointer.checkpointables_metadata(step)
    assert (found.metrics, found.custom_metadata) == ({"n": step}, {"at": step})


def test_the_two_classes_take_turns_with_every_kind_of_item(tmp_path):
    options = {"preservation_policy": ocp.training.preservation_policies.LatestN(2)}
    for step, kind in enumerate([ocp.training.Checkpointer, px.Checkpointer] * 3, 1):
        with kind(tmp_path, context=json_context(), **options) as checkpointer:
            assert steps(checkpointer) == [n for n in (step - 2, step - 1) if n > 0]
            if step > 1:
                assert_holds(checkpointer, step - 1)
            save(checkpointer, step)
        assert folders(tmp_path) == [n for n in (step - 1, step) if n > 0]
        inside = {path.name for path in (tmp_path / str(step)).iterdir() if path.is_dir()}
        assert inside == {*items(step), "metrics"}


def test_orbax_reads_steps_that_differ_only_in_their_strings_or_have_no_numbers(tmp_path):
    saved = [
        {"model": small(1)},
        {"model": small(1) | {"name": "a"}, "about": {"b": ["c"]}},
        {"about": {"b": "d"}},
        {"state": {"b": "e"}},
    ]
    with px.Checkpointer(tmp_path) as checkpointer:
        for step, each in enumerate(saved):
            checkpointer.save_checkpointables(step, each, metrics={"n": step} if step % 2 else None)
    for kind in px.Checkpointer, ocp.training.Checkpointer:
        with kind(tmp_path) as checkpointer:
            assert [x.metrics for x in checkpointer.checkpoints] == [None, {"n": 1}, None, {"n": 3}]
            for step, each in enumerate(saved):
                assert_same_bits(checkpointer.load_checkpointables(step), each)


def test_a_step_of_orbaxs_is_overwritten_in_its_own_folder(tmp_path):
    with ocp.training.Checkpointer(tmp_path) as theirs:
        theirs.save(1, small(1))
    with px.Checkpointer(tmp_path) as checkpointer:
        assert checkpointer.save(1, small(2), overwrite=True)
        assert_same_bits(ocp.load(tmp_path / "1", small(0)), small(2))


@pytest.mark.parametrize("name", ["checkpoint_100", "100"])
def test_a_step_without_items_loads_as_the_state(tmp_path, name):
    with older.PyTreeCheckpointer() as theirs:  # As Flax and Brax save.
        theirs.save(tmp_path / name, {"w": jnp.full(4, 7.0)})
    with px.Checkpointer(tmp_path) as checkpointer:
        assert checkpointer.load(100, {"w": jnp.zeros(4)})["w"].tolist() == [7] * 4
        assert checkpointer.load_checkpointables()["state"]["w"].tolist() == [7] * 4
        assert checkpointer.checkpointables_metadata().metadata["state"]["w"].shape == (4,)
        with pytest.raises(KeyError, match="holds one pytree"):
            checkpointer.load(100, checkpointable_name="model")


def test_a_step_that_was_copied_in_loads_whole_and_is_removed_in_its_turn(tmp_path):
    with px.Checkpointer(tmp_path / "first", context=json_context()) as checkpointer:
        save(checkpointer, 1)
    shutil.copytree(tmp_path / "first" / "1", tmp_path / "copy" / "1")
    (tmp_path / "link").mkdir()
    (tmp_path / "link" / "1").symlink_to(tmp_path / "first" / "1")
    for name in "copy", "link":
        with px.Checkpointer(tmp_path / name, context=json_context(), keep=1) as checkpointer:
            assert_holds(checkpointer, 1)
            save(checkpointer, 2)
        assert folders(tmp_path / name) == [2]
    with px.Checkpointer(tmp_path / "first", context=json_context()) as checkpointer:
        assert_holds(checkpointer, 1)


def test_only_the_writer_deletes_so_a_live_chain_never_loses_its_base_unawares(tmp_path):
    options = {"full_every": 9, "patch_every": 1, "policy": px.checkpoint.lossless()}
    with px.Manager(tmp_path, **options) as manager:
        manager.save(1, small(1))
        manager.wait()
        with px.Checkpointer(tmp_path) as early:
            manager.save(9, small(9))
            manager.wait()
            with pytest.raises(px.SupersededError):
                early.delete(1)
        assert folders(tmp_path) == [1, 9]
        with px.Checkpointer(tmp_path) as other:
            other.delete(9)
        manager.save(10, small(10))
        with pytest.raises(px.SupersededError):
            manager.wait()
    assert_same_bits(px.load(tmp_path, small(0))[0], small(1))


def test_a_run_of_format_2_loads_whole_and_goes_on_as_orbaxs(tmp_path):
    run = shutil.copytree(FIXTURES / "checkpointer-2", tmp_path / "run")
    with px.Checkpointer(run, context=json_context(), keep=3) as checkpointer:
        assert steps(checkpointer) == [1, 2, 3]
        assert checkpointer.root_metadata().custom_metadata == {"run": "a"}
        assert_same_bits(checkpointer.load(1), {"w": np.arange(3), "name": "alone"})
        assert_holds(checkpointer, 2)
        assert_holds(checkpointer, 3)  # A patch.
        assert (checkpointer.directory / "3" / "data").is_dir()
        for step in 4, 5:
            save(checkpointer, step)
        assert steps(checkpointer) == [x.step for x in px.history(run) if x.step != 3] == [2, 4, 5]
    with ocp.training.Checkpointer(run, context=json_context()) as theirs:
        assert_holds(theirs, 5)
