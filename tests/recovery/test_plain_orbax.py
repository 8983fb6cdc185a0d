"""A run of plain Orbax adopts perturbax, leaves it, and comes back."""

import contextlib
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from disks import read_tree
from flax.training.train_state import TrainState
from orbax.checkpoint import v1
from states import assert_same_bits, assert_same_types, make_mesh, small, zoo

import perturbax as px


def orbax_saves(folder, steps, **options):
    with ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(**options)) as plain:
        for step in steps:
            plain.save(step, args=ocp.args.StandardSave(small(step)))


def go_on(folder, steps, start=None, offset=0):
    with px.Manager(folder, full_every=10) as manager:
        state, report = manager.restore(small(0), step=start)
        for step in steps:
            manager.save(step, small(step + offset), force=step == steps[-1])
    return state, report


def test_adopting_leaving_and_coming_back(tmp_path):
    orbax_saves(tmp_path, [10, 20])
    (tmp_path / "30.orbax-checkpoint-tmp").mkdir()
    theirs = read_tree(tmp_path)
    state, report = go_on(tmp_path, range(21, 46))
    assert (report.step, report.source, report.exact) == (20, "full", True)
    assert_same_bits(state, small(20))
    assert theirs.items() <= read_tree(tmp_path).items()

    with ocp.CheckpointManager(tmp_path) as plain:
        assert plain.latest_step() == 45
        assert_same_bits(plain.restore(45, args=ocp.args.StandardRestore(state)), small(45))
    orbax_saves(tmp_path, [50, 60], max_to_keep=2)

    assert_same_bits(go_on(tmp_path, range(61, 72))[0], small(60))
    assert_same_bits(go_on(tmp_path, [])[0], small(71))


def test_a_rollback_past_orbaxs_steps_abandons_them(tmp_path):
    orbax_saves(tmp_path, [10, 90], step_prefix="checkpoint")
    assert_same_bits(go_on(tmp_path, range(11, 36), start=10, offset=100)[0], small(10))
    assert_same_bits(go_on(tmp_path, [])[0], small(135))
    orbax_saves(tmp_path, [40])
    assert_same_bits(go_on(tmp_path, [])[0], small(40))


def test_every_kind_of_leaf_that_orbax_can_save_on_another_mesh(tmp_path):
    def state(step, mesh):
        return zoo(step, mesh) | {"empty": None, "numpy": np.arange(3) + 2**40 + step}

    with ocp.CheckpointManager(tmp_path) as plain:
        plain.save(3, args=ocp.args.StandardSave(state(3, make_mesh())))
    template = state(0, make_mesh((2, 2), "explicit"))
    restored, _ = px.Manager(tmp_path, full_every=1).restore(template)
    assert_same_bits(restored, state(3, None))
    assert_same_types(restored, template)


def test_flax_states(tmp_path, nnx):
    def states(seed):
        model = nnx.state(nnx.Linear(4, 4, rngs=nnx.Rngs(seed)))
        return model, TrainState.create(apply_fn=None, params=small(seed)["w"], tx=optimizer)

    optimizer = optax.adam(1e-3)
    model, train = states(1)
    saved = model, jax.jit(lambda x: x.replace(step=x.step + 7))(train)
    with ocp.CheckpointManager(tmp_path) as plain:
        plain.save(7, args=ocp.args.StandardSave(saved))
    restored, _ = px.Manager(tmp_path, full_every=1).restore(states(0))
    assert_same_bits(restored, saved)
    assert_same_types(restored, saved)


@pytest.mark.parametrize("layout", ["named item", "two items", "no item", "zarr3", "no ocdbt"])
def test_the_ways_that_orbax_lays_out_a_step(tmp_path, layout):
    state, save = {"a": small(1), "b": small(2)}, ocp.args.StandardSave
    if "item" in layout and layout != "no item":
        items = {"state": save(state)}
        items = {k: save(x) for k, x in state.items()} if layout == "two items" else items
        with ocp.CheckpointManager(tmp_path) as plain:
            plain.save(5, args=ocp.args.Composite(**items, notes=ocp.args.JsonSave({})))
    else:
        options = {"use_zarr3": layout == "zarr3", "use_ocdbt": layout != "no ocdbt"}
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(tmp_path / "5", state)
    restored, _ = px.Manager(tmp_path, full_every=1).restore({"a": small(0), "b": small(0)})
    assert_same_bits(restored, state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w": np.zeros((64, 64), np.float16)}, r"state\['w'\] is float16"),
        ({"w": np.zeros((32, 64), np.float32)}, r"state\['w'\] is float32\[32, 64\]"),
        ({"w": None}, r"state.w is in .* but not in the template"),
        ({"more": np.zeros(1)}, r"state\['more'\] is in the template but not"),
    ],
)
def test_nothing_is_cast_or_filled_in(tmp_path, change, message):
    orbax_saves(tmp_path, [5])
    with pytest.raises(px.InputError, match=message):
        px.Manager(tmp_path, full_every=1).restore(small(0) | change)


def test_exported_weights_beside_a_run_are_not_its_state(tmp_path):
    go_on(tmp_path, [1])
    ocp.PyTreeCheckpointer().save(tmp_path / "weights_5", {"w": small(5)["w"]})
    assert go_on(tmp_path, [])[1].step == 1
    assert px.load(tmp_path, small(0), allow_missing=True)[1].step == 1


def test_a_damaged_step_is_not_a_fresh_start(tmp_path):
    orbax_saves(tmp_path, [5])
    (tmp_path / "5/default/manifest.ocdbt").write_bytes(b"?")
    with pytest.raises(px.DamageError, match="cannot be read"):
        go_on(tmp_path, [])


def test_orbaxs_steps_are_neither_abandoned_by_accident_nor_overwritten(tmp_path, caplog):
    orbax_saves(tmp_path, [5])
    manager = px.Manager(tmp_path, full_every=5)
    with pytest.raises(px.InputError, match="reached step 5.*Call `restore` first"):
        manager.save(1, small(1))
    theirs = read_tree(tmp_path / "5")
    manager.save(5, small(6))
    manager.close()
    assert "plain Orbax cannot see it" in caplog.text
    assert read_tree(tmp_path / "5") == theirs
    assert_same_bits(px.load(tmp_path)[0], small(6))


@pytest.mark.parametrize("api", ["older", "newer"])
def test_the_json_items_of_an_adopted_run_are_its_extra(tmp_path, api):
    items = {"data": {"row": 448}, "notes": {"seeds": [1, 2.5], "a/b": "x", "no": None}}
    if api == "older":
        options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"])
        args = {name: ocp.args.JsonSave(x) for name, x in items.items()}
        args = ocp.args.Composite(state=ocp.args.StandardSave(small(7)), **args)
        with ocp.CheckpointManager(tmp_path, options=options) as plain:
            plain.save(7, args=args, metrics={"loss": 0.5})
    else:
        with v1.training.Checkpointer(tmp_path) as plain:
            plain.save_checkpointables(7, {"state": small(7), **items}, metrics={"loss": 0.5})
    state, report = go_on(tmp_path, [])
    assert_same_bits(state, small(7))
    assert report.extra == px.load(tmp_path / "7")[1].extra == items
    assert px.history(tmp_path)[0].metrics == {"loss": 0.5}
    assert_same_bits(px.load(tmp_path)[0], small(7))
    (tmp_path / "7/data" / ("metadata" if api == "older" else "_METADATA")).write_text("{")
    with pytest.raises(px.DamageError, match="7/data/.* is not JSON"):
        go_on(tmp_path, [])


def test_files_in_a_step_that_are_no_json_items_are_left_alone(tmp_path):
    class Raw:
        async def save(self, directory):
            return self.write(await directory.await_creation())

        async def write(self, folder):
            (folder / "metadata").write_bytes(b"\x80")

        async def load(self, directory):
            raise NotImplementedError

    with v1.training.Checkpointer(tmp_path) as plain:
        plain.save_checkpointables(7, {"state": small(7), "raw": Raw()})
    (tmp_path / "7/logs").mkdir()
    (tmp_path / "7/logs/eval.json").write_text("{}\n{}\n")
    with pytest.warns(UserWarning, match=r"the items \['raw'\] were not read"):
        state, report = go_on(tmp_path, [])
    assert_same_bits(state, small(7))
    assert report.extra is None


@pytest.mark.parametrize("rows", [[5], [5, 5, 5], [5, 6]])
def test_the_positions_that_grain_saved_for_each_process(tmp_path, rows):
    orbax_saves(tmp_path, [5])
    (tmp_path / "5/input").mkdir()
    for rank, row in enumerate(rows):
        (tmp_path / f"5/input/process_{rank}-of-{len(rows)}.json").write_text(f'{{"row": {row}}}')
    differ = len(set(rows)) > 1
    with pytest.warns(UserWarning, match="report.extras") if differ else contextlib.nullcontext():
        report = go_on(tmp_path, [])[1]
    assert report.extras == tuple({"input": {"row": row}} for row in rows)
    assert report.extra == (None if differ else {"input": {"row": 5}})


def test_a_later_step_of_another_model_is_passed_over_with_a_warning(tmp_path):
    go_on(tmp_path, [1])
    ocp.PyTreeCheckpointer().save(tmp_path / "5", {"w": small(5)["w"]})
    with pytest.warns(UserWarning, match="Passed over step 5 of plain Orbax's"):
        assert go_on(tmp_path, [])[1].step == 1


def test_a_missing_chunk_is_not_read_as_zeros(tmp_path):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(tmp_path / "5", small(5))
    (tmp_path / "5/w/0.0").unlink()
    with pytest.raises(px.DamageError, match="cannot be read"):
        px.load(tmp_path)


@pytest.mark.parametrize("position", [{"next_index": 64}, None])
def test_the_grain_example_never_starts_its_data_again(tmp_path, monkeypatch, position):
    items = {"state": ocp.args.StandardSave({"w": np.zeros((64, 16), np.float32)})}
    items |= {"input": ocp.args.JsonSave(position)} if position else {}
    with ocp.CheckpointManager(tmp_path) as plain:
        plain.save(2, args=ocp.args.Composite(**items))
    monkeypatch.setattr(sys, "argv", ["grain_input", str(tmp_path), "3"])
    with contextlib.nullcontext() if position else pytest.raises(SystemExit, match="no input"):
        runpy.run_path(str(Path(__file__).parents[2] / "examples/grain_input.py"))
    assert px.load(tmp_path)[1].extra == (position and {"next_index": 96})
