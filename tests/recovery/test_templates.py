"""Templates that are not just like the saved state: other containers, types, leaves and layouts."""

import collections
import dataclasses
import itertools
from typing import Any, NamedTuple

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import runs
from hypothesis import strategies as st
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from states import assert_same_bits, assert_same_types, make_mesh, normal, put, small

import perturbax as px
from perturbax.formats import keys_of

ALLOW_ALL = {"allow_cast": True, "allow_missing": True, "allow_unused": True}


def save(folder, state):
    with px.Manager(folder, full_every=1) as manager:
        manager.save(1, state)
    return folder


def restore(folder, template, **options):
    with px.Manager(folder, full_every=1) as manager:
        return manager.restore(template, **options)


def abstract(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)


class Pair(NamedTuple):
    gain: Any
    bias: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Fields:
    bias: Any
    gain: Any


def keyless(static):
    """A kind of dictionary that JAX knows without keys. `static` wraps those."""

    class Bag(dict):
        pass

    def flatten(bag):
        keys[data := static(tuple(bag))] = tuple(bag)
        return list(bag.values()), data

    keys = {}
    jax.tree_util.register_pytree_node(
        Bag, flatten, lambda data, values: Bag(zip(keys[data], values, strict=True))
    )
    return Bag


ONE, TWO, ZERO = np.full(3, 1.0), np.full(3, 2.0), np.zeros(3)
BY_NAME = [
    lambda gain, bias: {"gain": gain, "bias": bias},
    lambda gain, bias: collections.OrderedDict(gain=gain, bias=bias),
    lambda gain, bias: collections.OrderedDict(bias=bias, gain=gain),
    Pair,
    lambda gain, bias: Fields(bias, gain),
]
BY_NUMBER = [
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    lambda a, b: {0: a, 1: b},
    lambda a, b: collections.OrderedDict([("1", b), ("0", a)]),
]


@pytest.mark.parametrize("kinds", [BY_NAME, BY_NUMBER], ids=["names", "numbers"])
def test_leaves_match_by_path_whatever_their_containers(tmp_path, kinds):
    pairs = list(itertools.product(kinds, kinds))
    save(tmp_path, [saved(ONE + n, TWO + n) for n, (saved, _) in enumerate(pairs)])
    state, report = restore(tmp_path, [wanted(ZERO, ZERO) for _, wanted in pairs])
    assert_same_bits(state, [wanted(ONE + n, TWO + n) for n, (_, wanted) in enumerate(pairs)])
    assert report.missing == report.unused == report.cast == ()


def test_keys_that_are_spelt_alike_are_not_swapped(tmp_path):
    ordered = collections.OrderedDict
    save(tmp_path, ordered([(1, ONE), ("1", TWO), ("a.b", ONE), ("a", {"b": TWO})]))
    state, _ = px.load(tmp_path, ordered([("a", {"b": ZERO}), ("1", ZERO), (1, ZERO)]))
    assert_same_bits(list(state.values()), [{"b": TWO}, TWO, ONE])
    with pytest.raises(px.InputError, match="No path matches"):
        px.load(tmp_path, Pair(ZERO, ZERO), allow_missing=True)


@hypothesis.given(
    st.lists(st.text("a1.[]'\"\\ é\n", max_size=6) | st.integers(-99, 99), max_size=4)
)
@hypothesis.example(["']['", "\\", "\"'", "<flat index 0>", ".", "\n"])
def test_any_keys_come_back_from_their_path(keys):
    path = jax.tree_util.keystr(tuple(map(jax.tree_util.DictKey, keys)))
    assert keys_of(path) == tuple(keys)


def test_an_nnx_state_and_plain_dictionaries(tmp_path, nnx):
    saved, other = (nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(seed))) for seed in (1, 2))
    save(tmp_path / "nnx", saved)
    save(tmp_path / "pure", pure := nnx.to_pure_dict(saved))
    assert_same_bits(px.load(tmp_path / "nnx", nnx.to_pure_dict(other))[0], pure)
    assert_same_bits(px.load(tmp_path / "pure", other)[0], saved)
    np.testing.assert_array_equal(px.load(tmp_path / "nnx")[0]["kernel"]["value"], pure["kernel"])


@pytest.mark.parametrize(
    "static",
    [tuple, lambda keys: ("settings", 3, keys), lambda keys: tuple((key, None) for key in keys)],
    ids=["keys", "keys among settings", "pairs"],
)
@pytest.mark.parametrize("keys", [("gain", "bias", "other"), (4, 5, 6)])
def test_a_container_that_hides_its_keys_is_never_swapped(tmp_path, static, keys):
    bag, (a, b, c) = keyless(static), keys
    save(tmp_path, {"bag": bag({a: ONE, b: TWO}), "list": [ONE, TWO]})
    state, _ = px.load(tmp_path, {"bag": bag({a: ZERO, b: ZERO, c: ZERO})}, allow_missing=True)
    assert_same_bits(list(state["bag"].values()), [ONE, TWO, ZERO])
    for name, order in ("bag", (b, a)), ("bag", (c, a, b)), ("bag", (b,)), ("list", (a, b)):
        with pytest.raises(px.InputError, match=rf"state\['{name}'\] hides its keys"):
            restore(tmp_path, {name: bag(dict.fromkeys(order, ZERO))}, **ALLOW_ALL)


def before(step, mesh=None):
    return small(step, mesh) | {"old": put(normal(step, 8), mesh)}


def after(step, mesh=None):
    """With `w` in another type, a leaf less and a leaf more, and in another order."""
    state = small(step, mesh)
    ema = put(np.full(4, 7, np.float32), mesh, "x")
    return collections.OrderedDict(w=state["w"].astype(jnp.bfloat16), ema=ema, step=state["step"])


@pytest.mark.parametrize("source", ["full", "patches", "local", "plain"])
def test_a_state_that_has_changed_from_every_source(tmp_path, source):
    options = {"full_every": 10, "local_dir": tmp_path / "local" if source == "local" else None}
    if source == "patches":
        options |= {"policy": px.checkpoint.round_robin(1), "patch_every": 1}
    if source == "plain":
        ocp.PyTreeCheckpointer().save(tmp_path / "run/3", before(3))
    else:
        with runs.Killed(tmp_path / "run", **options) as manager:
            for step in (3,) if source == "full" else (1, 2, 3):
                manager.save(step, before(step))
    template = after(0, make_mesh())
    with px.Manager(tmp_path / "run", **options) as manager:
        assert_same_bits(manager.restore(before(0))[0], before(3))
        for option, leaf in zip(ALLOW_ALL, ["w", "ema", "old"], strict=True):
            with pytest.raises(px.InputError, match=rf"{option}=True.*:\n  state\W+{leaf}\b") as e:
                manager.restore(template, **ALLOW_ALL | {option: False})
            assert str(e.value).count("allow_") == 1
        state, report = manager.restore(template, **ALLOW_ALL)
        assert_same_bits(state, after(3))
        assert_same_types(state, template)
        assert report.source == source.replace("plain", "full")
        assert (report.cast, report.missing) == (("['w']",), ("['ema']",))
        assert report.unused == (".old" if source == "plain" else "['old']",)
        manager.save(4, after(4))
        assert_same_bits(manager.restore(after(0))[0], after(4))


def test_no_option_allows_another_shape_or_kind_of_key(tmp_path):
    save(tmp_path, {"w": ONE, "key": jax.random.key(0), "many": [ONE] * 11})
    template = {"w": np.zeros(4), "key": jax.random.key(0, impl="rbg"), "many": [ONE[:1]] * 11}
    with pytest.raises(px.InputError, match=r"state\['key'\] is key<rbg>(?s:.*)and 5 more$"):
        px.load(tmp_path, template, **ALLOW_ALL)
    with pytest.raises(px.InputError, match=r"state\['key'\] is uint32\[\]"):
        px.load(tmp_path, {"key": np.uint32(0)}, **ALLOW_ALL)


def test_a_missing_leaf_that_is_abstract_needs_init(tmp_path):
    mesh = make_mesh()
    save(tmp_path, small(1))
    template = jax.tree.map(abstract, after(0, mesh))
    for read in px.load, restore:
        with pytest.raises(px.InputError, match=r"lacks state\['ema'\].* `init=`"):
            read(tmp_path, template, **ALLOW_ALL)
    with pytest.raises(px.InputError, match=r"`init` makes no array like .*\['ema'\]"):
        restore(tmp_path, template, init=lambda: small(0), **ALLOW_ALL)
    state, _ = restore(tmp_path, template, init=lambda: after(0), **ALLOW_ALL)
    assert_same_bits(state, after(1))
    assert_same_types(state, after(0, mesh))


CASTS = [
    (np.float32([1 + 2**-9, -np.inf, 1e-45]), jnp.bfloat16, [1, -np.inf, 0]),
    (np.array([1.5, -2], jnp.bfloat16), jnp.float8_e4m3fn, [1.5, -2]),
    (np.array([-8, 7], jnp.int4), np.float16, [-8, 7]),
    (np.float64([3, -4]), np.int8, [3, -4]),
    (np.int64([2**31 - 1]), np.int32, [2**31 - 1]),
    (np.array([True, False]), np.complex64, [1, 0]),
    (np.zeros((0, 2)), np.float16, np.zeros((0, 2))),
    (np.float32([7e4]), np.float16, None),
    (np.float32([-np.inf]), jnp.float8_e4m3fn, None),
    (np.float32([0.5]), np.int32, None),
    (np.int64([2**31]), np.int32, None),
    (np.int32([-1]), np.uint32, None),
    (np.int32([2]), np.bool_, None),
    (np.complex64([1j]), np.float32, None),
]


def test_a_cast_may_round_but_not_change_a_number(tmp_path):
    save(tmp_path, {n: values for n, (values, _, _) in enumerate(CASTS)} | {-1: ONE})
    for n, (values, dtype, expected) in enumerate(CASTS):
        template = {n: jax.ShapeDtypeStruct(values.shape, dtype), -1: ZERO}
        if expected is None:
            with pytest.raises(px.InputError, match=rf"state\[{n}\] holds .* cannot"):
                px.load(tmp_path, template, allow_cast=True)
        else:
            state, _ = px.load(tmp_path, template, allow_cast=True)
            assert_same_bits(state[n], np.array(expected).astype(dtype))


def test_an_optimizer_whose_type_changed_in_the_first_step(tmp_path):
    optimizer, params = optax.adam(0.1), jnp.ones(4, jnp.bfloat16)
    with jax.numpy_dtype_promotion("standard"):
        _, stepped = optimizer.update(
            jnp.full(4, 0.3, jnp.float32), fresh := optimizer.init(params)
        )
    with pytest.raises(px.InputError, match=r"allow_cast=True(?s:.*)\.mu is bfloat16"):
        restore(save(tmp_path, stepped), fresh)
    state, _ = restore(tmp_path, fresh, allow_cast=True)
    assert_same_bits(state, jax.tree.map(lambda x, y: x.astype(y.dtype), stepped, fresh))


@pytest.mark.parametrize("on_mesh", [False, True])
def test_a_device_layout_is_kept(tmp_path, on_mesh):
    w = put(values := normal(0, 8, 6), make_mesh() if on_mesh else None, "x", "y")
    w = jax.device_put(w, Format(Layout(major_to_minor=(1, 0)), w.sharding))
    save(tmp_path, {"w": w})
    for like in w, jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=w.format):
        for read in px.load, restore:
            found = read(tmp_path, {"w": like})[0]["w"]
            assert found.format == w.format
            np.testing.assert_array_equal(found, values)


def test_a_template_from_eval_shape_is_on_the_current_mesh(tmp_path):
    state = small(1, mesh := make_mesh(kind="explicit"))
    save(tmp_path, state)
    with jax.set_mesh(mesh):
        template = jax.eval_shape(lambda x: jax.tree.map(jnp.negative, x), state)
        for read in px.load, restore:
            found, _ = read(tmp_path, template)
            assert_same_bits(found, state)
            assert found["w"].sharding == state["w"].sharding
    nowhere = NamedSharding(mesh.abstract_mesh, jax.P("x"))
    with pytest.raises(px.InputError, match=r"state\['w'\] is on an abstract mesh"):
        px.load(tmp_path, {"w": jax.ShapeDtypeStruct((64, 64), np.float32, sharding=nowhere)})
