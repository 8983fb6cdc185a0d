"""`rename=`: from the names of a template's leaves to the saved ones."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import runs
from states import assert_same_bits, assert_same_types, make_mesh, normal, put

import perturbax as px


def old(step):
    body = [put(normal(step + n, 8, 8), None) for n in range(2)]
    return {"params": {"body": body}, "key": jax.random.key(step), "rate": 0.5}


def new(step, mesh=None):
    encoder = [put(normal(step + n, 8, 8), mesh, "x", "y") for n in range(2)]
    return {"params": {"encoder": encoder}, "rng": jax.random.key(step), "rate": 0.125}


RENAME = {"params.encoder": "params.body", "rng": "key", "rate": None}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with px.Manager(folder := tmp_path_factory.mktemp("rename")) as manager:
        manager.save(3, old(3))
    return folder


@pytest.mark.parametrize("source", ["full", "patches", "local", "plain"])
def test_from_every_source_and_again_after_a_restart(tmp_path, source):
    options = {"local_dir": tmp_path / "local", "snapshot_every": 1} if source == "local" else {}
    if source == "patches":
        options = {"policy": px.checkpoint.lossless(), "patch_every": 1}
    if source == "plain":
        ocp.PyTreeCheckpointer().save(tmp_path / "run/3", old(3))
    else:
        with runs.manager(tmp_path / "run", **options) as manager:
            for step in (3,) if source == "full" else (2, 3):
                manager.save(step, old(step))
    template = new(0, make_mesh())
    for step in 3, 4:
        with runs.manager(tmp_path / "run", **options) as manager:
            state, report = manager.restore(template, rename=RENAME)
            assert_same_bits(state, new(step))
            assert_same_types(state, template)
            assert (report.step, report.missing, len(report.unused)) == (step, ("['rate']",), 1)
            assert step == 4 or report.source == source.replace("plain", "full")
            manager.save(step + 1, new(step + 1, make_mesh()) | {"rate": 9.0})


def test_a_function_and_the_longest_name_that_fits(run):
    first, second = old(3)["params"]["body"]
    state, _ = px.load(run, [first * 0] * 2, rename=lambda name: f"params.body.{name}")
    assert_same_bits(state, [first, second])
    rename = {"a": "params.body", "a.0": "params.body.1"}
    assert_same_bits(px.load(run, {"a": [first * 0] * 2}, rename=rename)[0]["a"], [second] * 2)


def test_a_swap_is_not_patched_onto_the_old_chain(tmp_path):
    options = {"policy": px.checkpoint.lossless(), "patch_every": 1}
    saved = {"a": put(normal(1, 64, 64), None), "b": put(normal(2, 64, 64), None)}
    with runs.manager(tmp_path, **options) as manager:
        manager.save(1, saved)
    with runs.manager(tmp_path, **options) as manager:
        state, _ = manager.restore(saved, rename={"a": "b", "b": "a"})
        manager.save(2, state)
    assert_same_bits(px.load(tmp_path)[0], {"a": saved["b"], "b": saved["a"]})


def test_two_leaves_on_other_shardings_read_one(run):
    zeros, mesh = np.zeros((8, 8), np.float32), make_mesh()
    template = {"x": put(zeros, mesh, "x"), "y": put(zeros, mesh, None, "y"), "z": zeros}
    state, _ = px.load(run, template, rename=lambda _: "params.body.1")
    assert_same_bits(state, dict.fromkeys("xyz", normal(4, 8, 8)))
    assert_same_types(state, template)


def test_an_abstract_leaf_that_is_kept_comes_from_init(run):
    template = old(0) | {"rate": jax.ShapeDtypeStruct((), np.float32)}
    with runs.manager(run) as manager:
        first = lambda: old(0) | {"rate": np.float32(2)}  # noqa: E731
        state, _ = manager.restore(template, rename={"rate": None}, init=first)
    assert_same_bits(state, old(3) | {"rate": np.float32(2)})


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"params.bodi": "x"}, "has 'params.bodi', which is not in the template.* 'params.body'"),
        ({"rate": "lr"}, r"state\['rate'\] is in the template but not in the checkpoint as 'lr'"),
        ({"rate": "params.body.0"}, "Give these their saved shapes"),
        ({"rate": ("a", "b")}, r"gives \('a', 'b'\) for 'rate'"),
        (lambda name: 3, "gives 3 for 'key'"),
        (["rate"], "`rename` is a list"),
    ],
)
def test_mistakes(run, rename, message):
    with pytest.raises(px.InputError, match=message):
        px.load(run, old(0), rename=rename)


def test_mistakes_show_before_anything_is_saved_and_without_a_template(run, tmp_path):
    with runs.manager(tmp_path) as manager, pytest.raises(px.InputError, match="not in the templ"):
        manager.restore(old(0), rename={"lr": None})
    with pytest.raises(px.InputError, match="Pass a template"):
        px.load(run, rename={"rate": None})
