"""The soak command passes on a real job, and would notice each promise being broken."""

import os

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from typer.testing import CliRunner

import perturbax as px
from perturbax.cli._app import app
from perturbax.experiments._soak_worker import _state, find_wrong
from perturbax.experiments.promises import Promises, SoakError


@pytest.mark.parametrize("flags", [[], ["--in-place"], ["--spares", "1"]])
def test_a_few_kills(tmp_path, flags):
    result = CliRunner().invoke(
        app, ["soak", "--kills", "4", "--hosts", "2", "--dir", str(tmp_path), *flags]
    )
    assert result.exit_code == 0, result.exception
    assert "4 kills: no wrong state, no lost commit, no hang" in result.output
    assert ("restarts in place" in result.output) == bool(flags)
    assert not os.listdir(tmp_path)


def test_a_wrong_value_or_step_is_seen():
    mesh = Mesh(np.array(jax.devices()[:2]), ("hosts",))
    state, nudged = _state(5, mesh), _state(5, mesh)
    nudged["params"]["w"] = nudged["params"]["w"].at[3, 3].add(1e-3)
    assert not find_wrong(state, px.Report(5, "full", extras=([5, 0], [5, 0])))
    assert not find_wrong(nudged, px.Report(5, "patches"))
    assert find_wrong(nudged, px.Report(5, "full")) == ["['params']['w']"]
    for other in [4, 0], [5, 1]:
        assert find_wrong(state, px.Report(5, "full", extras=([5, 0], other))) == ["extra"]
    assert "['momentum']['w']" in find_wrong(state, px.Report(6, "patches"))


@pytest.mark.parametrize(
    ("wiped", "step", "exact", "message"),
    [
        ("a", 20, True, None),
        ("a", 19, True, "Lost snapshot"),
        ("a", 21, False, "Lost snapshot"),
        ("ab", 18, False, None),
        ("ab", 16, False, "Lost commit"),
        ("ab", 12, True, "Lost commit"),
    ],
)
def test_lost_work_is_seen(wiped, step, exact, message):
    promises = Promises(tolerate=1)
    promises.note({"life": 3, "saved": 21, "full": 12, "patch": 18})
    promises.wiped.update(wiped)
    event = {"restored": step, "exact": exact, "source": "some", "wrong": [], "damage": 0}
    event["saved_by"] = 3
    if message:
        with pytest.raises(SoakError, match=message):
            promises.note(event)
    else:
        promises.note(event)
        assert promises.restored == step


def test_an_abandoned_state_a_lost_checkpoint_and_a_fresh_reader_are_seen():
    promises = Promises(tolerate=1)
    promises.note({"life": 3, "saved": 13, "full": 12, "patch": -1})
    found = {"exact": True, "source": "full", "wrong": [], "damage": 0, "saved_by": 2}
    with pytest.raises(SoakError, match="had been abandoned"):
        promises.note(found | {"restored": 24})
    with pytest.raises(SoakError, match="step 12 is gone"):
        promises.check_kept([0, 13, 14, 24])
    with pytest.raises(SoakError, match="step 12 is gone"):
        promises.check_kept([24, 26])
    promises.check_kept([24, 36])
    promises.check_kept([26, 36])  # A crash cut step 24 short, and 26 made up for it.
    promises.note(found | {"read": 12})
    with pytest.raises(SoakError, match="told that it is fresh"):
        promises.note(found | {"read": 0, "source": "fresh"})
