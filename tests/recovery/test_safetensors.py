"""`px.load` of safetensors, which the format's own library wrote."""

import json

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from states import assert_same_bits, assert_same_types, make_mesh, normal, put, zoo

import perturbax as px
from perturbax.recovery import export
from perturbax.saves import Plain, _safetensors, open_plain
from perturbax.storage import Folder

INDEX = "model.safetensors.index.json"
PARTS = {
    "model-00001-of-00002.safetensors": {"h.0.w": normal(0, 8, 6), "h.1.w": normal(1, 8, 6)},
    "model-00002-of-00002.safetensors": {"norm": normal(2, 6, dtype=np.float16)},
}
NESTED = {"h": {0: {"w": normal(0, 8, 6)}, 1: {"w": normal(1, 8, 6)}}}
NESTED |= {"norm": normal(2, 6, dtype=np.float16)}
FIRST, SECOND = PARTS


def write_index(folder, change=None, encoding="utf-8"):
    places = {name: file for file, tensors in PARTS.items() for name in tensors} | (change or {})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}), encoding)


@pytest.fixture
def model(tmp_path):
    for file, tensors in PARTS.items():
        save_file(tensors, tmp_path / file, {"format": "pt"})
    write_index(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_with_an_index_and_one_file(model, encoding):
    write_index(model, encoding=encoding)
    for path in model, model / INDEX:
        state, report = px.load(path)
        assert_same_bits(state, NESTED)
        assert (report.step, report.exact, report.extra) == (0, True, None)
    assert_same_bits(px.load(model / SECOND)[0], {"norm": NESTED["norm"]})


@pytest.mark.parametrize("spec", [(), ("x",), (None, "y"), ("x", "y")])
def test_onto_a_mesh_by_nested_flat_or_other_names(model, spec):
    like = put(np.zeros((8, 6), np.float32), make_mesh(), *spec)
    templates = {"h": [None, {"w": like}]}, {"h.1.w": like}, {"last": like}
    for template in templates:
        state, report = px.load(
            model, template, rename={"last": "h.1.w"} if "last" in template else None
        )
        assert_same_bits(jax.tree.leaves(state), [normal(1, 8, 6)])
        assert_same_types(state, template)
        assert report.unused == (".h[0].w", ".norm")


def test_our_own_export_comes_back_whole(tmp_path):
    saved, template = zoo(5, make_mesh()), zoo(0, make_mesh((2, 2), "explicit"))
    del saved["int4"], template["int4"]
    with px.Manager(tmp_path / "run") as manager:
        manager.save(5, saved)
    export(tmp_path / "run", tmp_path / "run/model.safetensors", "safetensors")
    state, report = px.load(tmp_path / "run/model.safetensors", template)
    assert_same_bits(state, saved)
    assert_same_types(state, template)
    assert report.step == 5
    assert px.load(tmp_path / "run")[1].extras == (None,)  # The run, and not the file in it.


def test_an_export_from_safetensors(model):
    export(model, model / "half.safetensors", "safetensors", only=["h/1"], dtype="float16")
    assert_same_bits(load_file(model / "half.safetensors"), {"h.1.w": normal(1, 8, 6, dtype="f2")})


def test_names_that_cannot_nest(tmp_path):
    save_file(tensors := {"a": np.ones(2), "a.b": np.zeros(2)}, tmp_path / "x.safetensors")
    assert_same_bits(px.load(tmp_path)[0], tensors)


def read_boxes(folder, boxes):
    """What a process with these shards gets, and how many bytes it reads."""
    store, sizes = Folder(str(folder)), []
    reader, read_into = open_plain(store, Plain(0, "w.safetensors")), store.read_into
    store.read_into = lambda *arguments: sizes.append(size := read_into(*arguments)) or size
    return reader.read([boxes])[0], sum(sizes)


@pytest.mark.parametrize(
    "boxes",
    [
        [((4, 8), (0, 4096))],
        [((0, 2), (0, 4096)), ((8, 10), (0, 4096))],
        [((0, 16), (1024, 2048))],
        [((4, 8), (0, 2048)), ((4, 8), (2048, 4096))],
    ],
)
def test_a_process_reads_only_its_own_ranges(tmp_path, boxes):
    save_file({"w": normal(0, 16, 4096)}, tmp_path / "w.safetensors")
    _, size = read_boxes(tmp_path, boxes)
    assert size == sum(4 * (b - a) * (d - c) for (a, b), (c, d) in boxes)


SHAPE = 5, 4, 6
SIDES = [st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True) for n in SHAPE]


@hypothesis.given(st.tuples(*SIDES), st.sampled_from([1, 16, 4096]), st.sampled_from([4, 50, 999]))
def test_any_box_is_numpys_slice(tmp_path_factory, sides, gap, largest):
    folder, values = tmp_path_factory.mktemp("box"), normal(0, *SHAPE)
    save_file({"w": values}, folder / "w.safetensors")
    box = tuple(tuple(sorted(side)) for side in sides)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_safetensors, "_WIDEST_GAP_ON_DISK", gap)
        patch.setattr(_safetensors, "_LARGEST_READ", largest)
        pieces, _ = read_boxes(folder, [box])
    np.testing.assert_array_equal(pieces[box], values[tuple(slice(*side) for side in box)])


def with_header(**fields):
    header = json.dumps({"norm": {"dtype": "F16", "shape": [6], "data_offsets": [0, 12]} | fields})
    return lambda _: len(header).to_bytes(8, "little") + header.encode() + bytes(12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:20], "does not start with a header"),
        (lambda _: b"", "does not start with a header"),
        (lambda _: b"<!DOCTYPE html>", "does not start with a header"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (with_header(shape=[7]), "the shape and the offsets of 'norm' differ"),
        (with_header(shape=[-6]), "the header of 'norm' is wrong"),
        (with_header(dtype="F4"), "'norm' in .* has the type F4"),
    ],
)
def test_a_broken_file_is_named(model, change, message):
    (model / SECOND).write_bytes(change((model / SECOND).read_bytes()))
    with pytest.raises(px.PerturbaxError, match=message) as caught:
        px.load(model)
    assert SECOND in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"norm": FIRST}, f"{FIRST} cannot be read: it lacks 'norm'"),
        ({"norm": "gone.safetensors"}, "gone.safetensors cannot be read: it is missing"),
        ({"norm": f"../{SECOND}"}, "no file in its folder"),
        ({"norm": 2}, "is no index of safetensors"),
    ],
)
def test_a_wrong_index(model, change, message):
    write_index(model, change)
    with pytest.raises(px.PerturbaxError, match=message):
        px.load(model)


def test_folders_and_files_that_do_not_say_what_is_meant(model):
    with pytest.raises(px.InputError, match="config.json is no index of safetensors"):
        px.load(model / "config.json")
    (model / INDEX).unlink()
    with pytest.raises(px.InputError, match="a part of a model, but no index"):
        px.load(model)
    (model / FIRST).rename(model / "a.safetensors")
    (model / SECOND).rename(model / "b.safetensors")
    with pytest.raises(px.InputError, match="holds a.safetensors, b.safetensors. Pass the one"):
        px.load(model)
