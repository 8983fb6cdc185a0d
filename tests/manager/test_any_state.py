"""States as they are: constants among the leaves, references, NumPy in `extra`, and `PerHost`."""

import dataclasses
import functools
import random

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from runs import manager
from states import assert_same_bits, small

import perturbax as px


def round_trip(folder, state, template, extra=None, **options):
    with manager(folder) as writer:
        writer.save(1, state, extra=extra)
    return manager(folder).restore(template, **options)


@dataclasses.dataclass
class Config:
    width: int = 3
    dtype: type = jnp.float32
    scale: np.float32 = np.float32(2)  # noqa: RUF009


def test_constants_come_from_the_template(tmp_path):
    def state(value, name):
        constants = [jax.nn.relu, jnp.tanh, functools.partial(jax.nn.gelu), lambda x: x, Config()]
        constants += [jax.make_mesh((1,), ("x",)), jax.P("x"), optax.sgd(0.1).init]
        return {"a": [*constants, np.dtype("f4"), b"x", object(), name], "w": jnp.full(3, value)}

    template = state(0.0, "valid")
    restored, _ = round_trip(tmp_path, state(5.0, "same"), template)
    assert all(x is y for x, y in zip(restored["a"], template["a"], strict=True))
    assert_same_bits(restored["w"], jnp.full(3, 5.0))
    with ocp.CheckpointManager(tmp_path) as plain:
        assert_same_bits(plain.restore(1, args=ocp.args.StandardRestore())["w"], restored["w"])


class Unregistered:
    __slots__ = ("layers",)

    def __init__(self):
        self.layers = [{"w": jnp.ones(2)}]

    def __call__(self): ...


@pytest.mark.parametrize(
    "make",
    [Unregistered, np.random.default_rng, random.Random, lambda: np.array(["a"]), bytearray],
)
def test_what_would_lose_values_is_no_constant(tmp_path, make):
    state = {"w": jnp.ones(2), "odd": make()}
    with manager(tmp_path) as writer:
        for call in writer.restore, functools.partial(writer.save, 1):
            with pytest.raises(px.InputError, match=r"state\['odd'\] is a"):
                call(state)


def test_a_string_that_changes_is_logged_once(tmp_path, caplog):
    with manager(tmp_path, full_every=1) as writer:
        writer.restore(small(0) | {"phase": "warm-up"})
        for step, phase in enumerate(["warm-up", "decay", "decay"], 1):
            writer.save(step, small(step) | {"phase": phase})
    assert caplog.text.count("state['phase'] is 'decay', but strings are not saved") == 1


@pytest.mark.parametrize(("source", "step"), [("local", 3), ("patches", 2), ("full", 1)])
def test_an_equinox_model_needs_no_filter(tmp_path, source, step):
    model = eqx.nn.MLP(32, 2, 16, 1, key=jax.random.key(0))

    def state(n):
        moved = jax.tree.map(lambda x: x + n if eqx.is_array(x) else x, model)
        optimizer = optax.adam(0.1).init(eqx.filter(model, eqx.is_array))
        return {"model": moved, "opt": optimizer, "dropout": eqx.nn.Dropout(0.25)}

    options = {"policy": px.checkpoint.round_robin(1), "patch_every": 2}
    with manager(tmp_path / "run", local_dir=tmp_path / "local", **options) as writer:
        assert writer.restore(first := state(0))[0] is first
        for n in 1, 2, 3:
            writer.save(n, state(n))
    options["local_dir"] = tmp_path / "local" if source == "local" else None
    with manager(tmp_path / "run", **options) as reader:
        restored, report = reader.restore(
            eqx.filter_eval_shape(state, 0), step=step, exact=source != "patches"
        )
    assert report.source == source and eqx.tree_equal(restored, state(step))
    assert_same_bits(restored["model"](jnp.ones(32)), state(step)["model"](jnp.ones(32)))


def test_a_state_with_constants_is_saved_at_the_end(tmp_path):
    states = [{"w": jnp.full(2, n), "f": lambda: 0, "name": "x"} for n in range(3)]
    with pytest.raises(KeyError), px.Manager(tmp_path, full_every=10) as writer:
        for step in 1, 2:
            writer.save(step, states[step], metrics={"loss": jnp.float32(step)})
        raise KeyError
    assert manager(tmp_path).restore(states[0])[0]["w"][0] == 2
    assert px.history(tmp_path)[-1].metrics == {"loss": 2}


def test_a_reference_comes_back_as_one(tmp_path):
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    lone = jax.new_ref(jnp.float32(2))
    saved, template = (jax.new_ref(jax.device_put(np.full(4, x), sharding)) for x in (1.0, 0.0))
    with jax.set_mesh(sharding.mesh):
        (restored, lone), _ = round_trip(tmp_path, [saved, lone], [template, lone])
    assert lone[...].item() == 2
    assert isinstance(restored, jax.Ref) and restored.sharding == template.sharding
    assert (restored[...].tolist(), template[...].tolist()) == ([1] * 4, [0] * 4)


def test_an_unreduced_leaf_is_refused_by_name(tmp_path):
    mesh = jax.make_mesh((2,), ("x",))
    with jax.set_mesh(mesh):
        rows = jax.device_put(np.ones((2, 4), "f4"), jax.P("x"))
        partial = jnp.einsum("ij,ik->jk", rows, rows, out_sharding=jax.P(unreduced={"x"}))
    with pytest.raises(px.InputError, match=r"state\['g'\] has the sharding.*jax.reshard"):
        round_trip(tmp_path, {"g": partial}, None)


def test_numpy_values_in_extra_come_back(tmp_path):
    rngs = [
        np.random.Generator(k(3)) for k in (np.random.MT19937, np.random.PCG64, np.random.Philox)
    ]
    values = [np.int64(2), np.float32("nan"), np.bool_(True), jnp.bfloat16.dtype.type(1.5)]
    values += [np.arange(6, dtype=">u2").reshape(2, 3).T, np.array(7), np.zeros((0, 2))]
    values += [np.array(["a", "bc"]), np.datetime64("2020-01-01"), np.complex64(1j)]
    extra = {"rngs": [rng.bit_generator.state for rng in rngs], "values": values, "b": b"\xff"}
    extra["json"] = {1: (2, float("inf")), "tag": {"__perturbax__": 3}}
    found = round_trip(tmp_path, small(1), small(0), extra)[1].extra
    for rng, state in zip(rngs, found["rngs"], strict=True):
        expected, rng.bit_generator.state = rng.random(), state
        assert rng.random() == expected
    for x, y in zip(found["values"], values, strict=True):
        assert (type(x), x.dtype, x.shape, x.tobytes()) == (type(y), y.dtype, y.shape, y.tobytes())
    assert found["b"] == b"\xff"
    assert found["json"] == {"1": [2, float("inf")], "tag": {"__perturbax__": 3}}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (np.random.default_rng, "bit_generator.state"),
        (lambda: jnp.ones(1), "np.asarray"),
        (lambda: np.array([None]), "object"),
        (lambda: np.zeros(1, "i4,f4"), "cannot be stored"),
        (lambda: np.ma.masked_all(1), "MaskedArray"),
    ],
)
def test_an_extra_that_cannot_come_back_is_refused_even_with_nothing_due(tmp_path, make, message):
    with manager(tmp_path) as writer:
        for step in 1, 2:
            with pytest.raises(px.InputError, match=message):
                writer.save(step, small(step), extra={"x": make()})
            writer.save(step, small(step))


def test_a_dtype_that_changes_warns_once_at_the_save(tmp_path):
    state = lambda dtype, count: {"mu": jnp.ones(4, dtype), "count": count}  # noqa: E731
    with manager(tmp_path, full_every=1) as writer:
        template, _ = writer.restore(state(jnp.bfloat16, 0))
        writer.save(1, state(jnp.bfloat16, jnp.int32(1)))  # A Python number has no width.
        with pytest.warns(
            match=r"state\['mu'\] is float32 but was bfloat16\. .*allow_cast"
        ) as said:
            writer.save(2, state(jnp.float32, jnp.int32(2)))
        writer.save(3, state(jnp.float32, jnp.int32(3)))
        assert said[0].filename == __file__
        assert writer.restore(template, allow_cast=True)[0]["count"] == 3
        writer.save(4, state(jnp.float32, jnp.int32(4)))


def own(n):
    values = {"obs": np.sin(np.arange(600.0) * n), "env": jnp.sin(jnp.arange(600.0) * n), "size": n}
    values |= {"key": jax.random.key(n), "weak": jnp.asarray(1.0 * n), "none": np.zeros((0, 2))}
    return {"w": jnp.full(512, n, jnp.float32), "own": px.PerHost(values | {"name": "cart"})}


@pytest.mark.parametrize("offload", [None, False])
def test_per_host_leaves_are_exact_under_a_policy(tmp_path, offload):
    options = {"policy": px.checkpoint.delta(2, offload=offload), "patch_every": 1}
    with manager(tmp_path, **options) as writer:
        for step in 1, 2, 3:
            writer.save(step, state := own(step))
            state["own"].value["obs"][:] = -1
        restored, report = writer.restore(own(0))
    found, expected = restored["own"].value, own(3)["own"].value
    assert report.source == "patches" and found.pop("name") == expected.pop("name")
    assert_same_bits(found, expected)
    assert jax.tree.map(type, found) == jax.tree.map(type, expected) and found["weak"].weak_type
    assert px.load(tmp_path)[0]["own"]["per_host"]["obs"].shape == (1, 600)


def test_a_per_host_template_may_be_abstract_new_or_a_python_number(tmp_path):
    shape = jax.ShapeDtypeStruct((2,), np.float32)
    template = {"own": px.PerHost([shape, 0]), "new": px.PerHost(shape)}
    init = lambda: {"own": px.PerHost([jnp.zeros(2), 0]), "new": px.PerHost(jnp.ones(2))}  # noqa: E731
    with pytest.raises(px.InputError, match="the template is abstract"):
        manager(tmp_path).restore(template)
    saved = {"own": px.PerHost([jnp.full(2, 7, np.float32), jnp.int32(3)])}
    state, _ = round_trip(tmp_path, saved, template, init=init, allow_missing=True)
    assert [x.tolist() for x in jax.tree.leaves(state)] == [[1, 1], [7, 7], 3]
