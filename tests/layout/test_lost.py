import jax
import numpy as np
import pytest
from states import assert_same_bits, assert_same_types, make_mesh, normal, put, zoo

import perturbax as px
from perturbax.checkpoint import partial_restore
from perturbax.layout import lost_devices, lost_hosts


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_only_shards_without_a_replica_come_from_the_checkpoint(kind):
    mesh = make_mesh(kind=kind)
    specs = {"both": ("x", "y"), "rows": ("x",), "columns": (None, "y"), "replicated": ()}
    state = {name: put(normal(0, 8, 6), mesh, *spec) for name, spec in specs.items()}
    saved = jax.tree.map(lambda x: x * np.nan, state)
    lost = lost_devices(state, [*mesh.devices[1], mesh.devices[3, 0].id])
    expected = {name: normal(0, 8, 6) for name in specs}
    expected["both"][2:4] = expected["both"][6:, :3] = expected["rows"][2:4] = np.nan
    for restore in partial_restore, jax.jit(partial_restore):
        jax.tree.map(np.testing.assert_array_equal, restore(state, saved, lost), expected)
    program = jax.jit(partial_restore).lower(state, saved, lost).compile().as_text()
    assert "all-gather" not in program


def test_every_kind_of_leaf():
    state, saved = zoo(1, mesh := make_mesh(kind="explicit")), zoo(0, mesh)
    restored = partial_restore(state, saved, lost_hosts(state, [0]))
    assert_same_bits(restored, saved | {name: state[name] for name in ("python", "numpy")})
    assert_same_types(restored, state)
    assert_same_bits(partial_restore(state, saved, True), saved)


def test_adams_moments_are_lost_together():
    mesh, w = make_mesh(), normal(0, 8, 8)
    state = {"mu": put(w, mesh, "x"), "nu": put(w, mesh)}
    lost = lost_devices(state, mesh.devices[0])
    assert lost["mu"].ravel().tolist() == lost["nu"].ravel().tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda w: lost_devices(w, [99]), "No device has the id 99"),
        (lambda w: lost_hosts(w, [1]), "no process 1"),
        (lambda w: partial_restore(w, w, np.ones(3, bool)), r"bool\[3\] does not fit state\['w'\]"),
        (lambda w: partial_restore(w, w, np.ones(4, np.int32)), "Pass booleans"),
        (lambda w: partial_restore(w, {"w": w["w"][:2]}, True), "two like states"),
    ],
)
def test_bad_input(act, message):
    with pytest.raises(px.InputError, match=message):
        act({"w": normal(0, 4, 4)})
