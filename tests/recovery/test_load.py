"""`px.load` and `px.history`: reading a run from outside it."""

import shutil
import time
from pathlib import Path

import jax
import load_worker
import numpy as np
import orbax.checkpoint as ocp
import pytest
import runs
from disks import read_tree
from fixtures import make
from jax.sharding import Mesh
from jobs import deadline
from orbax.checkpoint import v1
from states import assert_same_bits, assert_same_types, make_mesh, normal, put, small, zoo

import perturbax as px
from perturbax.catalog import inspect_directory
from perturbax.launch.processes import forked
from perturbax.launch.supervisor import Supervisor
from perturbax.storage import Folder


def trained(step, mesh=None):
    moments = {name: {"w": normal(n + step, 64, 64)} for n, name in enumerate(["mu", "nu"], 50)}
    return {"params": {"w": small(step, mesh)["w"]}, "opt": (moments, np.array(step, np.int32))}


def params(step, mesh=None):
    return {"params": trained(step, mesh)["params"]}


@pytest.fixture(scope="module")
def shared_run(tmp_path_factory):
    """Full checkpoints at 1 and 4, and approximate patches between and after them."""
    folder = tmp_path_factory.mktemp("load") / "run"
    with runs.Killed(folder, full_every=4, policy=px.checkpoint.delta(2), patch_every=1) as manager:
        for step in range(1, 7):
            manager.save(step, trained(step, make_mesh()), extra={"row": step})
            manager.wait()
    return folder


@pytest.fixture
def run(shared_run, tmp_path):
    return shutil.copytree(shared_run, tmp_path / "run")


def flip(folder, pattern="default/ocdbt.process_0/*/d/*", at=0):
    (path,) = folder.glob(pattern)
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("shape", [None, (2, 2), (1, 8)])
def test_a_part_of_the_state_on_any_mesh_and_nothing_changes(run, shape):
    mesh, before = shape and make_mesh(shape, "explicit"), read_tree(run)
    state, report = px.load(run, params(0, mesh))
    assert_same_bits(state, params(4))
    assert_same_types(state, params(0, mesh))
    assert (report.step, report.source, report.exact) == (4, "full", True)
    assert report.extra == {"row": 4}
    assert report.unused == ("['opt'][0]['mu']['w']", "['opt'][0]['nu']['w']", "['opt'][1]")
    assert read_tree(run) == before


def test_patches_are_used_only_if_asked_for_and_give_what_restore_does(run):
    manager = px.Manager(run, full_every=4, policy=px.checkpoint.delta(2))
    for step in None, 3:
        expected, restored = manager.restore(trained(0), step=step)
        state, report = px.load(run, params(0), step=step, exact=False)
        assert (report.step, report.source, report.exact) == (restored.step, "patches", False)
        assert_same_bits(state["params"], expected["params"])
    with pytest.raises(px.InputError, match="can: 1, 4. Patches count only with exact=False"):
        px.load(run, step=3)


def test_without_a_template_every_leaf_is_a_numpy_array_in_dictionaries(tmp_path):
    saved = zoo(1, make_mesh()) | {"a.b": {"it's": np.ones(2), "[0]": np.zeros(1)}}
    with px.Manager(tmp_path, full_every=1) as manager:
        manager.save(1, saved)
    state, _ = px.load(tmp_path)
    assert all(type(x) is np.ndarray and x.flags.writeable for x in jax.tree.leaves(state))
    del saved["none"]
    assert_same_bits(state, saved | {"numpy": dict(enumerate(saved["numpy"]))})


def test_a_bare_array_stays_one(tmp_path):
    with px.Manager(tmp_path, full_every=1) as manager:
        manager.save(1, np.arange(5.0))
    assert_same_bits(px.load(tmp_path)[0], np.arange(5.0))


def test_parameters_alone_read_only_their_own_bytes(tmp_path, monkeypatch):
    names = "mu", "nu", "params"
    state = {name: [normal(n, 256, 256), normal(n, 256)] for n, name in enumerate(names)}
    with px.Manager(tmp_path, full_every=1) as manager:
        manager.save(1, state)
    sizes, read, read_into = [], Folder.read, Folder.read_into

    def counted(call, size):
        def run(*args, **options):
            sizes.append(size(result := call(*args, **options)))
            return result

        return run

    monkeypatch.setattr(Folder, "read", counted(read, lambda data: len(data or b"")))
    monkeypatch.setattr(Folder, "read_into", counted(read_into, int))
    assert_same_bits(px.load(tmp_path, {"params": state["mu"]})[0]["params"], state["params"])
    assert 1 <= sum(sizes) / (257 * 256 * 4) < 1.05


def test_damage_counts_only_in_what_is_read(run):
    flip(run / "4")  # The first leaf is the optimizer's.
    assert px.load(run, params(0))[1].step == 4
    flip(run / "4", at=-1)
    with pytest.warns(px.DamageWarning, match="Loaded step 1 .* does not match its digest"):
        assert_same_bits(px.load(run, params(0))[0], params(1))
    for arguments in {"directory": run, "step": 4}, {"directory": run / "4"}:
        with pytest.raises(px.DamageError, match="does not match its digest"):
            px.load(**arguments)


@pytest.mark.parametrize(("inside", "step"), [("", 4), ("1", 1), ("1/default/", 1)])
def test_a_folder_inside_a_run(run, inside, step):
    state, report = px.load(f"{run}/{inside}", params(0))
    assert_same_bits(state, params(step))
    assert (report.step, report.extra) == (step, {"row": step})


def test_a_checkpoint_that_was_copied_out_of_its_run_is_still_checked(run, tmp_path):
    best = shutil.copytree(run / "1", tmp_path / "best")
    state, report = px.load(best, params(0))
    assert_same_bits(state, params(1))
    assert [report.step] == [save.step for save in px.history(best)] == [1]
    with pytest.raises(px.InputError, match="is one checkpoint, of step 1. For step 4"):
        px.load(best, step=4)
    flip(best, at=-1)
    with pytest.raises(px.DamageError, match="does not match its digest"):
        px.load(best)


def test_where_nothing_was_saved(run, tmp_path):
    with pytest.raises(px.InputError, match=f"Nothing was saved .* Pass a run in it: {run}"):
        px.load(tmp_path)
    for step in None, 3:
        with pytest.raises(px.InputError, match="Nothing was saved .* Check the path"):
            px.load(tmp_path / "typo", params(0), step=step)
    with pytest.raises(px.InputError, match="is a file"):
        px.load(run / "commits/beacon")
    assert px.history(tmp_path / "typo") == []
    with pytest.warns(UserWarning, match=f"{run} holds a run"):
        assert px.history(tmp_path) == []
    assert not (tmp_path / "typo").exists()


def test_a_writer_removes_the_checkpoint_that_is_being_read(tmp_path, monkeypatch):
    with px.Manager(tmp_path, full_every=1, keep=1) as writer:
        writer.save(1, trained(1))
        writer.wait()

        def rotate(*arguments):
            monkeypatch.undo()
            writer.save(2, trained(2))
            writer.wait()
            return Folder.read_into(*arguments)

        monkeypatch.setattr(Folder, "read_into", rotate)
        state, report = px.load(tmp_path, params(0))
        writer.save(3, trained(3))  # It is still the writer.
    assert report.step == 2
    assert_same_bits(state, params(2))


def save_with_orbax(folder, how):
    """Returns what to pass to `load`."""
    if how == "manager":
        with ocp.CheckpointManager(folder) as manager:
            for step in 2, 3:
                manager.save(step, args=ocp.args.StandardSave(trained(step)))
    elif how == "checkpointer":
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder, trained(3))
    elif how == "v1 run":
        with v1.training.Checkpointer(folder) as checkpointer:
            for step in 2, 3:
                checkpointer.save(step, trained(step), metrics={"loss": step / 4})
    else:
        v1.save(folder, trained(3))


@pytest.mark.parametrize(
    ("how", "insides"),
    [
        ("manager", ["", "3", "3/default"]),
        ("checkpointer", [""]),
        ("v1 run", ["", "3"]),
        ("v1", [""]),
    ],
)
def test_plain_orbax_of_either_api(tmp_path, how, insides):
    save_with_orbax(folder := tmp_path / "saved", how)
    template = params(0, make_mesh())
    for inside in insides:
        state, report = px.load(folder / inside, template)
        assert_same_bits(state, params(3))
        assert_same_types(state, template)
        assert (report.step, report.extra) == (3 * (len(insides) > 1), None)
        assert report.unused == (".opt[0].mu.w", ".opt[0].nu.w", ".opt[1]")
    expected = trained(3) | {"opt": dict(enumerate(trained(3)["opt"]))}
    assert_same_bits(px.load(folder)[0], expected)
    saves = px.history(folder)
    assert all(save.plain and save.bytes > 0 and save.time <= time.time() for save in saves)
    if how == "v1 run":
        assert [(x.step, x.metrics) for x in saves] == [(2, {"loss": 0.5}), (3, {"loss": 0.75})]


def test_of_two_like_items_the_template_must_name_one(tmp_path):
    items = {name: ocp.args.StandardSave(small(n)) for n, name in enumerate(["ema", "model"])}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.Composite(**items))
    assert_same_bits(px.load(tmp_path, {"model": small(9)})[0], {"model": small(1)})
    assert_same_bits(px.load(tmp_path / "1/ema", small(9))[0], small(0))
    assert set(px.load(tmp_path)[0]) == {"ema", "model"}
    with pytest.raises(px.InputError, match="Nest the template .* has state.ema.step"):
        px.load(tmp_path, small(9))


def test_an_item_that_holds_just_the_part_asked_for_is_not_preferred(tmp_path):
    v1.save_checkpointables(tmp_path / "1", {"state": small(1), "ema": {"w": small(7)["w"]}})
    with pytest.raises(px.InputError, match="Nest the template"):
        px.load(tmp_path, {"w": small(0)["w"]})
    assert_same_bits(px.load(tmp_path, small(0))[0], small(1))
    part = {"state": {"w": small(1)["w"]}}
    assert_same_bits(px.load(tmp_path, part)[0], part)


def test_folders_beside_orbaxs_steps_do_not_pass_for_them_in_silence(tmp_path):
    for n, name in enumerate(["100", "ema_100"]):
        v1.save(tmp_path / name, small(n))
    assert_same_bits(px.load(tmp_path)[0], small(0))
    assert [save.step for save in px.history(tmp_path)] == [100]
    (tmp_path / "ema_100").rename(tmp_path / "ema_900")
    with pytest.warns(UserWarning, match="Loaded .*/100, but .*/ema_900 is named another way"):
        assert_same_bits(px.load(tmp_path)[0], small(0))
    (tmp_path / "100").rename(tmp_path / "actor_100")
    with pytest.warns(UserWarning, match="Loaded .*/ema_900, but .*/actor_100 is named another"):
        px.load(tmp_path)


def test_one_checkpoint_by_a_link_or_by_a_wrong_name(tmp_path):
    with px.Manager(run := tmp_path / "run", full_every=10) as manager:
        for step in 10, 20:
            manager.save(step, small(step), extra=step)
    (tmp_path / "best").symlink_to(run / "10")
    assert px.load(tmp_path / "best")[1].extra == 10
    for wrong in "15", "5":
        with pytest.raises(px.InputError, match="no checkpoint in .* has the steps 10, 20. Pass"):
            px.load(run / wrong)
    with pytest.raises(px.InputError, match="one checkpoint, of step 10. For step 20"):
        px.load(run / "10", step=20)
    with pytest.raises(px.InputError, match="`allow_missing` is .*True or False"):
        px.load(run, small(0), allow_missing=["w"])
    for template in {"w": None}, "w", small:
        with pytest.raises(px.InputError, match="`template` holds no arrays"):
            px.load(run, template)


def test_a_checkpoint_that_orbax_has_not_finished(tmp_path):
    save_with_orbax(tmp_path / "3", "checkpointer")
    with pytest.raises(px.InputError, match="not finished"):
        px.load((tmp_path / "3").rename(tmp_path / "3.orbax-checkpoint-tmp"))


def test_history(run):
    saves = px.history(run)
    assert [(x.step, x.kind, x.exact) for x in saves] == [
        (step, "full" if step in (1, 4) else "patch", step in (1, 4)) for step in range(1, 7)
    ]
    times = [save.time for save in saves]
    assert times == sorted(times) and time.time() - 3600 < times[0] <= time.time()
    record = (run / "4/_PERTURBAX").stat().st_size
    assert saves[3].bytes == sum(map(len, read_tree(run / "4").values())) - record
    assert saves[5].bytes == next(run.glob("patches/rank0/*-6")).stat().st_size

    with px.Manager(run, full_every=4) as manager, pytest.warns(UserWarning, match="rolls"):
        manager.restore(trained(0), step=1)
        manager.save(2, trained(20) | {"more": put(np.ones(2, np.float32), None)})
    assert [(x.step, x.kind) for x in px.history(run)] == [(1, "full"), (2, "full")]
    assert 4 in [x.step for x in px.history(run, aside=True) if x.aside]
    assert_same_bits(px.load(run, params(0))[0], params(20))
    assert_same_bits(px.load(run, params(0), step=4)[0], params(4))


def test_two_ranks_together_and_one_of_them_alone(tmp_path):
    launch = forked(log := tmp_path / "log", load_worker.main, tmp_path)
    status = Supervisor(launch, 2, print, "abort", hang_timeout=300, tick=deadline(200)).run()
    assert status == 0, log.read_text()[-6000:]


def test_functions_strings_and_refs_in_a_template(run):
    template = {"params": {"w": jax.new_ref(small(0)["w"]), "act": jax.nn.silu, "pad": "same"}}
    state, report = px.load(run, template)
    assert isinstance(state["params"]["w"], jax.Ref) and not report.missing
    assert_same_bits(state["params"].pop("w")[...], small(4)["w"])
    assert state == {"params": {"act": jax.nn.silu, "pad": "same"}}


@pytest.mark.parametrize("version", [1, 2])
def test_the_runs_of_earlier_releases(version):
    run = Path(make.__file__).with_name(f"format-{version}") / "delta"
    expected = make.state(1, Mesh(np.array(jax.devices()[:2]), ("hosts",)))
    for directory in run, run / "full/1":
        state, report = px.load(directory, {"params": expected["params"] * 0})
        assert_same_bits(state["params"], expected["params"])
        assert report.extras == ([0, 1], [1, 1], [2, 1])
    with np.load(run.parent / "replayed.npz") as replayed:
        assert px.load(run, exact=False)[0]["nu"].tobytes() == replayed["delta.nu"].tobytes()
    assert [(x.step, x.exact) for x in px.history(run)] == [(1, True), (2, False), (3, False)]


def test_patches_that_keep_every_bit_count_as_exact(tmp_path):
    options = {"full_every": 10, "policy": px.checkpoint.lossless(), "patch_every": 1}
    with runs.Killed(tmp_path, **options) as manager:
        for step in 1, 2, 3:
            manager.save(step, trained(step), metrics={"loss": 1 / step})
    state, report = px.load(tmp_path, params(0))
    assert_same_bits(state, params(3))
    assert (report.source, report.exact) == ("patches", True)
    found = [(save.exact, save.metrics) for save in px.history(tmp_path)]
    assert found == [(True, {"loss": 1 / step}) for step in (1, 2, 3)]
    info = inspect_directory(tmp_path)
    assert (info.exact_step, info.approximate_step) == (3, None)
