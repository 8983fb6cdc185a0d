"""`perturbax export`, checked with the formats' own readers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import runs
import safetensors
from disks import read_tree
from orbax.checkpoint import v1
from safetensors.numpy import load_file
from states import assert_same_bits, bits, make_mesh, normal, put, small, zoo
from typer.testing import CliRunner

import perturbax as px
from perturbax.cli._app import app
from perturbax.storage import Folder

POLICY = px.checkpoint.delta(2)


def trained(step, mesh=None):
    params = {"layers": [small(step, mesh)["w"], normal(step, 7)]}
    opt = jax.tree.map(lambda x: x + step, optax.adamw(1.0).init(small(step, mesh)["w"]))
    return {"params": params, "params_ema": jnp.ones(2), "opt": opt, "key": jax.random.key(step)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "run"
    with runs.Killed(folder, full_every=100, policy=POLICY, patch_every=1) as manager:
        for step in 1, 2, 3:
            manager.save(step, trained(step, make_mesh()))
    return folder


def export(*arguments):
    return CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False).output


def saved(folder, state):
    with px.Manager(folder, full_every=1) as manager:
        manager.save(1, state)
    return folder


@pytest.mark.parametrize(("options", "said"), [([], "1 from full"), (["--step", 3], "approximate")])
def test_both_of_orbaxs_apis_open_it_with_the_runs_own_template(run, tmp_path, options, said):
    before, template = read_tree(run), trained(0)
    out = tmp_path / "new" / "out"
    assert said in export(run, out, *options)
    reader = px.Manager(run, full_every=100, policy=POLICY, patch_every=1)
    expected, report = reader.restore(template, exact=not options)
    assert_same_bits(ocp.StandardCheckpointer().restore(out, template), expected)
    assert_same_bits(v1.load(out, template), expected)
    for found in ocp.StandardCheckpointer().restore(out), v1.load(out):
        assert_same_bits(found["params"], expected["params"])
    state, again = px.load(out, template)
    assert_same_bits(state, expected)
    assert again.step == report.step
    assert read_tree(run) == before and list(out.parent.iterdir()) == [out]


def test_every_kind_of_leaf_as_orbax(tmp_path):
    state = zoo(1, make_mesh())
    export(saved(tmp_path / "run", state), tmp_path / "out")
    state |= {"empty": None, "numpy": tuple(map(np.asarray, state["numpy"]))}
    assert_same_bits(ocp.StandardCheckpointer().restore(tmp_path / "out", state), state)


def test_every_kind_of_leaf_as_safetensors(tmp_path):
    state = zoo(1, make_mesh())
    with pytest.raises(px.InputError, match=r"state\['int4'\] .* has no type int4"):
        export(saved(tmp_path / "with", state), out := tmp_path / "out.safetensors")
    del state["int4"]
    export(saved(tmp_path / "without", state), out)
    found = dict(safetensors.deserialize(out.read_bytes()))
    kinds = {name: found[name]["dtype"] for name in ("stacked", "eight", "keys", "numpy.1")}
    assert kinds == {"stacked": "BF16", "eight": "F8_E4M3", "keys": "U32", "numpy.1": "I64"}
    for path, x in jax.tree.leaves_with_path(state):
        tensor = found.pop(jax.tree_util.keystr(path, simple=True, separator="."))
        assert (tuple(tensor["shape"]), bytes(tensor["data"])) == bits(x)[::2]
    assert not found


@pytest.mark.parametrize("only", ["params", "params/layers/", "params.layers", "['params']"])
def test_a_part_in_another_type(run, tmp_path, only):
    out = tmp_path / "model.safetensors"
    export(run, out, "--step", 2, "--only", only, "--only", "opt/0/count", "--dtype", "float16")
    w, b = px.load(run, step=2, exact=False)[0]["params"]["layers"].values()
    expected = {"params.layers.0": w.astype("f2"), "params.layers.1": b.astype("f2")}
    assert_same_bits(load_file(out), expected | {"opt.0.count": np.int32(2)})
    with safetensors.safe_open(out, "numpy") as file:
        assert file.metadata() == {"step": "2", "exact": "false"}


def test_from_plain_orbax(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "5", trained(5))
    export(tmp_path / "5", tmp_path / "out", "--only", "opt", "--dtype", "bfloat16")
    narrow = lambda x: x.astype(jnp.bfloat16) if x.dtype == np.float32 else x  # noqa: E731
    expected = {"opt": jax.tree.map(narrow, trained(5)["opt"])}
    assert_same_bits(ocp.StandardCheckpointer().restore(tmp_path / "out", expected), expected)
    with pytest.raises(px.InputError, match="part of the checkpoint"):
        export(tmp_path / "5", tmp_path / "5/out")


def test_it_says_when_patches_reach_further(run, tmp_path):
    assert "Pass --step 3" in " ".join(export(run, tmp_path / "a").split())
    assert "--step" not in export(run, tmp_path / "b", "--step", 1)


@pytest.mark.parametrize("spec", [(), (None, "x")])
def test_a_large_leaf_is_read_once_and_a_part_at_a_time(tmp_path, monkeypatch, spec):
    values = np.arange(6 * 2**20, dtype=np.float32).reshape(-1, 1024)
    run = saved(tmp_path / "run", {"w": put(values, make_mesh(), *spec)})
    out, reads, read_into = tmp_path / "w.safetensors", [], Folder.read_into

    def count(*arguments):
        written = sum(path.stat().st_size for path in tmp_path.glob(".w.*"))
        reads.append((written, read_into(*arguments)))
        return reads[-1][1]

    monkeypatch.setattr(Folder, "read_into", count)
    export(run, out)
    np.testing.assert_array_equal(load_file(out)["w"], values)
    assert sum(size for _, size in reads) == values.nbytes
    assert max(written for written, _ in reads) > values.nbytes / 2


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_nothing_is_replaced(run, tmp_path, name):
    for place in "file", "folder/" + name, "link":
        (tmp_path / place).mkdir(parents=True)
    (tmp_path / "file" / name).write_text("mine")
    (tmp_path / "folder" / name / "notes").write_text("mine")
    (tmp_path / "link" / name).symlink_to(tmp_path / "nowhere")
    for place in "file", "folder", "link":
        with pytest.raises(px.InputError, match="replaces nothing"):
            export(run, tmp_path / place / name)
    assert list(read_tree(tmp_path).values()) == [b"mine"] * 2


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_a_failure_half_way_leaves_nothing(tmp_path, name):
    run = saved(tmp_path / "run", {"a": normal(0, 1024, 1024), "z": np.float32([1, 1e6])})
    with pytest.raises(px.InputError, match=r"state\['z'\] holds 1000000.0, which float16 cannot"):
        export(run, tmp_path / name, "--dtype", "float16")
    for pack in run.glob("1/default/ocdbt.process_0/*/d/*"):
        pack.write_bytes(pack.read_bytes()[:-1] + b"?")
    with pytest.raises(px.DamageError, match="does not match its digest"):
        export(run, tmp_path / name)
    assert list(tmp_path.iterdir()) == [run]


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("../out", ["--only", "param"], "nothing under param. .* key, opt, params, params_ema"),
        ("../out", ["--dtype", "int8"], "no floating-point type"),
        ("../out", ["--dtype", "half a float"], "no floating-point type"),
        ("../out", ["--step", 9], "Steps that can: 1, 2, 3"),
        ("9", [], "part of the run"),
        ("patches/out", [], "part of the run"),
        ("weights_9", [], "part of the run"),
        ("weights_9/params", [], "part of the run"),
        ("../out", ["--only", "params/w"], "nothing under params/w. .* params/layers, and"),
    ],
)
def test_bad_arguments(run, out, options, message):
    with pytest.raises(px.InputError, match=message):
        export(run, run / out, *options)
    assert not (run / out).exists()


def test_names_that_would_collide(tmp_path):
    run = saved(tmp_path / "run", {"a.b": np.ones(3), "a": {"b": np.zeros(3)}})
    with pytest.raises(px.InputError, match="one name 'a.b'"):
        export(run, tmp_path / "out", "--format", "safetensors")
    export(run, tmp_path / "out")
    assert_same_bits(
        ocp.StandardCheckpointer().restore(tmp_path / "out"), [np.zeros(3), np.ones(3)]
    )
