"""`px.Checkpointer`: what it stores, what it refuses, and the way from Orbax and back."""

import asyncio
import collections
import dataclasses
import datetime
import inspect
import os
import threading

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as older
import pytest
from disks import PACK, before_writes, no_space
from orbax.checkpoint import pathways
from orbax.checkpoint import v1 as ocp
from states import assert_same_bits, assert_same_types, make_mesh, put, small, zoo

import perturbax as px

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")
saving, keeping = ocp.training.save_decision_policies, ocp.training.preservation_policies
Pair = collections.namedtuple("Pair", "first second")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Masked:
    w: jax.Array
    mask: np.ndarray = dataclasses.field(metadata={"static": True})


def steps(checkpointer):
    return [each.step for each in checkpointer.checkpoints]


def batches():
    return iter(grain.MapDataset.range(100).shuffle(seed=0).to_iter_dataset())


def with_json():
    context, registry = ocp.Context(), ocp.handlers.local_registry()
    context.checkpointables.registry = registry.add(
        ocp.handlers.JsonHandler, checkpointable_name="config"
    )
    return context


def test_it_has_all_of_orbaxs_methods_and_arguments():
    theirs = ocp.training.Checkpointer
    names = [name for name in vars(theirs) if not name.startswith("_") or name == "__init__"]
    assert {*names} <= {*vars(px.Checkpointer)}
    for name in names:
        if callable(getattr(theirs, name)) and "pytree" not in name:
            expected, ours = (
                [(x.name, x.kind, x.default) for x in inspect.signature(f).parameters.values()]
                for f in (getattr(theirs, name), getattr(px.Checkpointer, name))
            )
            assert ours[: len(expected)] == expected, name


def test_every_kind_of_leaf_comes_back_with_and_without_an_abstract_tree(tmp_path):
    mesh = make_mesh()
    with px.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state := zoo(1, mesh))
        loaded = checkpointer.load(1, zoo(0, mesh))
        assert_same_bits(loaded, state)
        assert_same_types(loaded, state)
        state["python"] = {str(key): value for key, value in state["python"].items()}
        state["numpy"] = list(state["numpy"])
        for abstract in None, checkpointer.metadata().metadata:
            assert_same_bits(loaded := checkpointer.load(1, abstract), state)
            assert loaded["stacked"].sharding == state["stacked"].sharding


def test_containers_and_abstract_leaves_give_what_orbax_gives(tmp_path):
    w = put(np.arange(8, dtype=np.float32), make_mesh(kind="explicit"), "x")
    state = {"w": w, "host": np.ones(2), "n": 3, "name": "a", "pair": Pair(1.5, (True, None))}
    state |= {"empty": [{}, [], (), optax.EmptyState()], "by_number": {0: 1, 10: 2}}
    changes = [
        {"w": jnp.zeros(8, jnp.bfloat16), "n": 0.0, "host": jnp.zeros(2)},
        {"w": np.zeros(8, np.float32), "n": jnp.zeros((), jnp.int32), "name": "other"},
        {"w": jax.ShapeDtypeStruct, "n": int, "name": str, "host": np.ndarray},
        {"w": ocp.PLACEHOLDER, "host": None},
    ]
    results = []
    for kind in px.Checkpointer, ocp.training.Checkpointer:
        with kind(tmp_path / str(len(results))) as checkpointer:
            checkpointer.save(0, state)
            abstracts = [None, *(state | each for each in changes)]
            results.append([checkpointer.load(0, abstract) for abstract in abstracts])
    assert list(map(repr, results[0])) == list(map(repr, results[1]))
    assert results[0][0]["w"].sharding == results[1][0]["w"].sharding
    with px.Checkpointer(tmp_path / "0") as checkpointer:
        for wrong, message in ({"w": jnp.zeros(3)}, "with shape"), ({"name": 1}, "as a str"):
            with pytest.raises(KeyError, match=message):
                checkpointer.load(0, state | wrong)


def test_iterators_and_json_belong_to_the_step_of_the_call(tmp_path):
    data, config = batches(), {"sizes": [1, 2], "name": "é\n"}
    with px.Checkpointer(tmp_path, context=with_json()) as checkpointer:
        next(data)
        checkpointer.save_checkpointables_async(1, {"data": data, "config": config})
        expected = [next(data) for _ in range(5)]
        config["sizes"].clear()

    async def in_a_notebook():
        return reader.load_checkpointables(1, {"data": batches(), "config": None})

    with px.Checkpointer(tmp_path) as reader:
        loaded = asyncio.run(in_a_notebook())
        assert [next(loaded["data"]) for _ in range(5)] == expected
        assert loaded["config"] == {"sizes": [1, 2], "name": "é\n"}
        assert reader.checkpointables_metadata().metadata == {"data": None, "config": None}
        with pytest.raises(ValueError, match="must pass an instance"):
            reader.load_checkpointables(1, {"data": None})


def test_a_part_of_an_nnx_model_loads_inside_a_context(tmp_path, nnx):
    def model(seed):
        rngs = nnx.Rngs(seed)
        return nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs)

    context = ocp.Context()  # As Tunix makes it.
    context.asynchronous.timeout_secs = 1200
    context.pathways_options.checkpointing_impl = pathways.CheckpointingImpl.from_options()
    partial = ocp.Context(context)
    partial.pytree.loading.partial_load = True
    abstract = {"model": nnx.state(model(1), nnx.LoRAParam)}
    names = ocp.path.step.standard_name_format()
    with px.Checkpointer(tmp_path, context=context, step_name_format=names) as checkpointer:
        checkpointer.save_checkpointables(1, {"model": nnx.state(model(0)), "more": small(1)})
        with pytest.raises(KeyError, match=r"also has 'model.bias.value'.*partial_load"):
            checkpointer.load_checkpointables(1, abstract)
        with partial:
            loaded = checkpointer.load_checkpointables(1, abstract)
    assert_same_bits(loaded, {"model": nnx.state(model(0), nnx.LoRAParam)})


def test_a_response_ends_with_the_write(tmp_path, monkeypatch):
    go, done = threading.Event(), threading.Event()
    before_writes(PACK, lambda: go.wait(120), monkeypatch.setattr)
    with px.Checkpointer(tmp_path) as checkpointer:
        response = checkpointer.save_async(1, small(1))
        response.on_complete(lambda saved: saved and done.set())
        with pytest.raises(TimeoutError):
            response.result(timeout=0)
        assert checkpointer.is_saving_in_progress() and checkpointer.latest.step == 1
        assert checkpointer.save_async(2, small(2)) is None  # The default policy skips meanwhile.
        assert not done.is_set() and px.history(tmp_path) == []
        go.set()
        assert response.result() is True and done.wait(120)
        assert not checkpointer.is_saving_in_progress() and checkpointer.should_save(2)
    assert_same_bits(checkpointer.load(None, small(0)), small(1))  # After `close`, as in Orbax.
    checkpointer.close()


def test_a_save_that_fails_removes_nothing(tmp_path, monkeypatch):
    with ocp.training.Checkpointer(tmp_path) as theirs:
        theirs.save(1, small(1))
    with px.Checkpointer(tmp_path, keep=2) as checkpointer:
        checkpointer.save(2, small(2))
        with pytest.raises(px.InputError, match="NaN"):
            checkpointer.save(2, {"w": jnp.full(3, jnp.nan)}, overwrite=True)
        with monkeypatch.context() as patch:
            before_writes(PACK, no_space, patch.setattr)
            with pytest.raises(px.StorageError, match="No space"):
                checkpointer.save_async(3, small(3)).result()
            with pytest.raises(px.StorageError, match="No space"):
                checkpointer.wait()
        assert steps(checkpointer) == [each.step for each in px.history(tmp_path)] == [1, 2]
        assert checkpointer.save(3, small(3))
        assert steps(checkpointer) == [each.step for each in px.history(tmp_path)] == [2, 3]


def test_close_raises_a_failed_write_while_another_error_is_handled(tmp_path, monkeypatch):
    before_writes(PACK, no_space, monkeypatch.setattr)
    checkpointer = px.Checkpointer(tmp_path)
    checkpointer.save_async(1, small(1))
    try:
        raise StopIteration
    except StopIteration:
        with pytest.raises(px.StorageError, match="No space"):
            checkpointer.close()
    assert checkpointer.latest is None


def test_it_takes_over_from_orbax_and_both_apis_read_what_it_wrote(tmp_path):
    data, prefixed = batches(), ocp.path.step.standard_name_format(step_prefix="step")
    with ocp.training.Checkpointer(tmp_path, step_name_format=prefixed) as theirs:
        next(data)
        theirs.save_checkpointables(1, {"model": small(1), "data": data}, metrics={"loss": 2.0})
    (tmp_path / "7.orbax-checkpoint-tmp").mkdir()

    with px.Checkpointer(tmp_path, cleanup_tmp_directories=True) as checkpointer:
        assert (checkpointer.latest.step, checkpointer.latest.metrics) == (1, {"loss": 2.0})
        loaded = checkpointer.load_checkpointables(None, {"model": small(0), "data": batches()})
        assert_same_bits(loaded["model"], small(1))
        assert next(loaded["data"]) == next(data)
        checkpointer.save(2, small(2))
        checkpointer.save_checkpointables(3, {"model": small(3), "data": data})
        assert checkpointer.latest.path == checkpointer.directory / "3"
    assert not (tmp_path / "7.orbax-checkpoint-tmp").exists()

    for step, name in (2, "state"), (3, "model"):
        with ocp.training.Checkpointer(tmp_path) as theirs:
            assert steps(theirs) == [2, 3]
            assert_same_bits(theirs.load(step, small(0), checkpointable_name=name), small(step))
        assert_same_bits(ocp.load(tmp_path / str(step), small(0)), small(step))
        with older.CheckpointManager(tmp_path) as theirs:
            wanted = older.args.Composite(**{name: older.args.PyTreeRestore(small(0))})
            assert_same_bits(theirs.restore(step, args=wanted)[name], small(step))
    assert_same_bits(px.load(tmp_path, small(0), step=2)[0], small(2))
    assert_same_bits(px.load(tmp_path, {"model": small(0)})[0]["model"], small(3))


def test_it_finds_the_steps_that_orbax_does_and_leaves_other_folders_alone(tmp_path):
    with ocp.training.Checkpointer(tmp_path) as theirs:
        theirs.save_checkpointables(5, {"data": batches()})
    for name in "best_3", "export_900":
        ocp.save(tmp_path / name, small(3))
    with px.Checkpointer(tmp_path, keep=1) as checkpointer:
        assert steps(checkpointer) == [5]
        loaded = checkpointer.load_checkpointables(5, {"data": batches()})
        assert next(loaded["data"]) == next(batches())
        assert checkpointer.save(6, small(6))
    assert steps(px.Checkpointer(tmp_path)) == [6] and not (tmp_path / "5").exists()
    assert all(ocp.is_orbax_checkpoint(tmp_path / name) for name in ("best_3", "export_900"))


def test_it_goes_on_from_a_managers_run_and_the_other_way_round(tmp_path):
    with px.Manager(tmp_path, full_every=10) as manager:
        manager.save(1, small(1), metrics={"loss": 1.0})
    with px.Checkpointer(tmp_path, full_every=10) as checkpointer:
        assert checkpointer.latest.metrics == {"loss": 1.0}
        assert_same_bits(checkpointer.load(None, small(0)), small(1))
        assert checkpointer.metadata().metadata["w"].shape == small(1)["w"].shape
        assert [n for n in range(2, 25) if checkpointer.save(n, small(n))] == [10, 20]
    with px.Manager(tmp_path, full_every=10) as manager:
        assert_same_bits(manager.restore(small(0))[0], small(20))


def test_all_of_a_managers_checkpoints_are_listed_and_a_cast_is_logged(tmp_path, caplog):
    for numbers in [10], [11, 20]:
        with px.Manager(tmp_path, full_every=10, keep=None) as manager:
            manager.restore(small(0))
            for step in numbers:
                manager.save(step, small(step))
    with px.Checkpointer(tmp_path) as checkpointer:
        checkpointer.load(11, small(0) | {"w": small(0)["w"].astype(jnp.bfloat16)})
        assert "Cast ['w']" in caplog.text
        checkpointer.save(21, small(21))
        assert steps(checkpointer) == [x.step for x in px.history(tmp_path)] == [10, 11, 20, 21]
        assert checkpointer.delete(11)


def test_a_tree_is_described_anew_when_it_may_have_changed(tmp_path):
    with px.Checkpointer(tmp_path) as checkpointer:
        for step, text in enumerate(np.array(["ab", "cd"])):
            checkpointer.save(step, {"text": text, "w": 1})
        assert checkpointer.load()["text"] == "cd"
        for step in 2, 3:
            assert checkpointer.save(step, {"masked": Masked(jnp.ones(2), np.ones(2))})


def test_an_older_writer_is_refused(tmp_path):
    with px.Checkpointer(tmp_path) as late, px.Checkpointer(tmp_path) as other:
        other.save(5, small(5))
        with pytest.raises(px.SupersededError):
            late.save(1, small(1))
        late.reload()
        assert steps(late) == [5] and not late.should_save(5)


def test_the_contexts_timeout_counts(tmp_path):
    context = ocp.Context()
    context.asynchronous.timeout_secs = 77
    with px.Checkpointer(tmp_path, context=context) as checkpointer:
        assert checkpointer._run.engine.job.peers.timeout == 77


def test_orbax_saves_a_run_with_options_that_only_it_can_follow(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(ocp.training, "Checkpointer", px.Checkpointer)  # As for a trainer.
    context, names = ocp.Context(), ocp.path.step.standard_name_format(step_prefix="a")
    context.array.saving.use_ocdbt = False
    with px.Checkpointer(tmp_path, context=context, step_name_format=names) as checkpointer:
        checkpointer.save(1, small(1))
    assert caplog.text.count("use_ocdbt`, `step_name_format`, so Orbax's own class") == 1
    assert (tmp_path / "a_1/state").exists() and not list(tmp_path.rglob("manifest.ocdbt"))
    assert_same_bits(px.load(tmp_path, small(0))[0], small(1))
    with context, pytest.raises(px.InputError, match="use_ocdbt`.*not go with `local_dir`"):
        px.Checkpointer(tmp_path, local_dir=tmp_path / "local")
    assert "step_name_format" in inspect.signature(px.Checkpointer).parameters


@pytest.mark.parametrize(("name", "expected"), [("preservation_policy", [2]), ("keep", [2, 3])])
def test_only_orbaxs_argument_lets_the_newest_checkpoint_go(tmp_path, name, expected):
    best = keeping.BestN(get_metric_fn=lambda m: m["score"], n=1)
    with px.Checkpointer(tmp_path, **{name: best}) as checkpointer:
        for step, score in (1, 5), (2, 7), (3, 6):
            assert checkpointer.save(step, small(step), metrics={"score": score})
        assert steps(checkpointer) == [x.step for x in px.history(tmp_path)] == expected
        assert_same_bits(checkpointer.load(None, small(0)), small(expected[-1]))
        checkpointer.save(4, small(4), metrics={"score": 8})
    assert [x.step for x in px.history(tmp_path)] == [4]


def test_a_run_goes_on_before_a_step_that_was_overwritten_and_let_go(tmp_path):
    best = keeping.BestN(get_metric_fn=lambda m: m["score"], n=2)
    with px.Checkpointer(tmp_path, preservation_policy=best) as checkpointer:
        for step in 1, 5:
            checkpointer.save(step, small(step), metrics={"score": step})
    best = keeping.CustomSteps([1, 2])
    with px.Checkpointer(tmp_path, preservation_policy=best) as checkpointer:
        assert checkpointer.save(5, small(6), overwrite=True) and steps(checkpointer) == [1]
        assert checkpointer.save(2, small(2)) and checkpointer.save(3, small(3))
    assert [x.step for x in px.history(tmp_path)] == [1, 2]
    assert_same_bits(px.load(tmp_path, small(0))[0], small(2))


def test_a_time_can_stand_for_the_policy(tmp_path):
    with px.Checkpointer(tmp_path, full_every=datetime.timedelta(hours=1)) as checkpointer:
        assert [n for n in range(3, 6) if checkpointer.save(n, small(n))] == [3]
    with px.Checkpointer(tmp_path, full_every=datetime.timedelta(microseconds=1)) as checkpointer:
        assert [n for n in range(3, 6) if checkpointer.should_save(n)] == [4, 5]


def test_the_logger_hears_of_saves_and_loads(tmp_path):
    class Logger(list):
        log_entry = list.append

    with px.Checkpointer(tmp_path, logger=(logger := Logger())) as checkpointer:
        checkpointer.save(4, small(4))
        checkpointer.load()
    assert [(x["event_type"], x["step"]) for x in logger] == [("save", 4), ("restore", 4)]


def test_what_it_cannot_do_is_refused(tmp_path):
    casting, padding = ocp.Context(), ocp.Context()
    casting.array.saving.storage_options.dtype = jnp.bfloat16
    padding.array.loading.enable_padding_and_truncation = True
    with pytest.raises(px.InputError, match="storage_options.dtype`.*not go with `keep`"):
        px.Checkpointer(tmp_path, context=casting, keep=2)
    with pytest.raises(px.InputError, match="not both"):
        px.Checkpointer(tmp_path, keep=3, preservation_policy=keeping.LatestN(2))
    with pytest.raises(px.InputError, match="`save_decision_policy` is 10"):
        px.Checkpointer(tmp_path, save_decision_policy=10)
    (file := tmp_path / "file").touch()
    with pytest.raises(px.StorageError, match="Not a directory"):
        px.Checkpointer(file)
    with pytest.raises(TypeError, match="max_to_keep"):
        px.Checkpointer(tmp_path, max_to_keep=3)
    with px.Checkpointer(tmp_path, context=with_json()) as checkpointer:
        checkpointer.save_checkpointables(1, {"a": small(1), "b": small(2)})
        with pytest.raises(NotImplementedError, match="only whole steps"):
            checkpointer.delete(1, checkpointable_name="a")
        with pytest.raises(NotImplementedError, match="Use `load`"):
            checkpointer.load_async(1)
        with padding, pytest.raises(NotImplementedError, match="enable_padding_and_truncation"):
            checkpointer.load_checkpointables(1)
        for items, options, message in [
            ({"config": os.urandom(2**20).hex()}, {}, "over the limit of 1 MiB"),
            ({"a": object()}, {}, "no handler takes"),
            ({"metrics": small(2)}, {}, "does not allow 'metrics'"),
            ({"a": {}}, {}, "is empty"),
            ({"a": small(2)}, {"custom_metadata": [1]}, "must be a dictionary"),
            ({"a": small(2)}, {"metrics": {"a": object()}}, "must be JSON"),
        ]:
            with pytest.raises(px.InputError, match=message):
                checkpointer.save_checkpointables(2, items, **options)
        assert steps(checkpointer) == [1]
