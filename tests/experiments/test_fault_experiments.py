import dataclasses
import json

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

from perturbax import InputError, faults
from perturbax.cli._reproduce_faults import app
from perturbax.experiments import _recovery, bounds, pairs, rework
from perturbax.experiments._journal import Journal


def reproduce(*arguments):
    runner = CliRunner(env={"COLUMNS": "120"})  # A narrow terminal would cut the tables' words.
    result = runner.invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def results(out):
    return json.loads((out / "results.json").read_text())["models"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A small table in Covertype's format, whose labels can be learnt."""
    folder = tmp_path_factory.mktemp("data")
    (folder / "covertype").mkdir()
    features = np.random.default_rng(0).integers(100, size=(200, 54))
    rows = np.c_[features, 1 + features[:, :7].argmax(axis=1)]
    np.savetxt(folder / "covertype" / "covtype.data", rows, "%d", ",")
    return folder


def test_the_bound_holds_and_is_tight_on_the_quadratic(tmp_path):
    assert "adversarial" in reproduce("bounds", "--out", tmp_path, "--trials", 50)
    found = results(tmp_path)["quadratic"]["faults"]
    for kind in "random", "adversarial", "repeated":
        assert (found[kind]["trials"], found[kind]["unconverged"]) == (50, 0)
        assert max(found[kind]["costs"]) > 100
        assert found[kind]["greatest_excess"] <= 1
    assert found["adversarial"]["widest_gap_at_cost_100_or_more"] < 0.02
    assert (tmp_path / "bounds-quadratic.png").read_bytes().startswith(b"\x89PNG")
    assert not jax.config.jax_enable_x64


def test_an_interrupted_run_resumes_to_the_same_results(data, tmp_path, monkeypatch):
    arguments = "partial-recovery", "--data", data, "--model", "MLR-Covertype", "--trials", 5
    reproduce(*arguments, "--out", tmp_path / "whole")
    trial, calls = _recovery.Experiment.trial, []

    def interrupted(self, number, wanted):
        calls.append(number)
        if len(calls) == 3:
            raise RuntimeError("interrupted")
        return trial(self, number, wanted)

    monkeypatch.setattr(_recovery.Experiment, "trial", interrupted)
    with pytest.raises(RuntimeError, match="interrupted"):
        reproduce(*arguments, "--out", tmp_path)
    with (tmp_path / "trials" / "mlr-covertype.jsonl").open("a") as file:
        file.write('{"key": "2", "val')
    reproduce(*arguments, "--out", tmp_path)
    assert calls == [0, 1, 2, 2, 3, 4]
    assert results(tmp_path) == results(tmp_path / "whole")
    found = results(tmp_path)["mlr-covertype"]
    reworks = [x["rework"]["mean"] for x in found["conditions"].values()]
    assert 0 < reworks[0] < reworks[1] < reworks[2] < found["full_recovery"]["mean"]
    with pytest.raises(InputError, match="holds trials with seed 0, not 1"):
        reproduce(*arguments, "--out", tmp_path, "--seed", 1)


@pytest.mark.slow
def test_priority_runs_every_policy(data, tmp_path):
    reproduce(
        "priority", "--data", data, "--model", "mlr-covertype", "--trials", 3, "--out", tmp_path
    )
    found = results(tmp_path)["mlr-covertype"]["conditions"]
    rework = {(x["policy"], x["every"]): x["rework"]["mean"] for x in found.values()}
    assert len(found) == 13
    assert abs(rework["delta", 1]) < rework["priority", 1] < rework["random", 1]
    assert (tmp_path / "priority.png").exists()


def test_a_trial_agrees_with_run_trials_and_with_the_cost_of_a_full_rollback(data):
    model = pairs.load("mlr-covertype", data, None)
    everything = _recovery.Condition("full", 8, 1.0)
    experiment = _recovery.Experiment(pairs.PAIRS["mlr-covertype"], model, 0)
    records = (experiment.trial(number, [everything]) for number in range(9))
    record = next(record for record in records if record["full_recovery"])
    cost = record["runs"][everything.name]["end"] - record["fault_free"]
    assert cost == pytest.approx(record["full_recovery"], abs=0.01)
    key = jax.random.key(0)
    crash = faults.crash(faults.at_step(record["failure"]), every=8)
    trials = faults.run_trials(
        key, model.init(key), model.step, crash,
        loss=model.loss, target=record["target"], max_steps=99, num_trials=1,
    )  # fmt: skip
    assert trials.costs[0] == pytest.approx(cost, abs=0.01)


@pytest.mark.parametrize(
    ("last", "expected"), [(62, [1, 0.75, 0]), (None, [np.nan, np.nan, 1])], ids=["ended", "not"]
)
def test_the_summary_has_a_mean_only_if_every_run_converged(last, expected):
    condition = _recovery.DELTA
    shared = {"failure": 4, "target": 1, "fault_free": 60, "limit": 70, "full_recovery": 4}
    records = [
        shared | {"full_norm": 2, "runs": {condition.name: {"end": end, "norm": 1}}}
        for end in (60.5, 60.5, last, 61)
    ]
    found = rework.summarize(records, [condition])["conditions"][condition.name]
    np.testing.assert_array_equal(
        [found["rework"]["mean"], found["reduction"]["mean"], found["unconverged"]], expected
    )


def test_bounds_reports_no_cost_for_runs_that_were_given_up(tmp_path, monkeypatch):
    def impatient(key, study=bounds._quadratic):
        whole = study(key)
        injectors = {"adversarial": whole.injectors["adversarial"]}
        return dataclasses.replace(whole, limit=1100, injectors=injectors)

    monkeypatch.setattr(bounds, "_quadratic", impatient)
    output = reproduce("bounds", "--out", tmp_path, "--trials", 20)
    found = results(tmp_path)["quadratic"]["faults"]["adversarial"]
    given_up = [bound > 100.5 for bound in found["bounds"]]  # This fault attains its bound.
    assert 0 < found["unconverged"] == sum(given_up) < 20
    assert [cost is None for cost in found["costs"]] == given_up
    assert found["mean_cost"] is found["greatest_excess"] is None
    assert "adversarial 20 - " in " ".join(output.split())


# Reuters and the CNN have tests of their own.
@pytest.mark.parametrize(
    "name", ["mlr-mnist", "mlr-covertype", "mf-movielens", "mf-jester", "lda-20news"]
)
@pytest.mark.slow
def test_a_pair_learns_its_published_data(data_dir, name):
    model = pairs.load(name, data_dir, {"mf-movielens": 2, "mf-jester": 20}.get(name, 128))
    key = jax.random.key(0)
    state, before = _recovery.advance(model, key, 1, jax.jit(model.init)(key))
    for done in 2, 3, 4:
        state, after = _recovery.advance(model, key, done, state)
    assert after < before


@pytest.mark.slow
def test_the_cnn_of_both_pairs_learns_mnist_to_its_target(data_dir):
    assert pairs.PAIRS["cnn-layer"].build is pairs.PAIRS["cnn-shard"].build
    # Loading trains to the target, to choose an iteration's length, and raises if it cannot.
    assert 1 <= pairs.load("cnn-layer", data_dir, 64).steps_per_iteration < 10


def test_errors(tmp_path):
    with pytest.raises(InputError, match=r"--model is 'svm'\. Choose from mlr-mnist"):
        reproduce("priority", "--model", "svm")
    with pytest.raises(InputError, match="Pass --data with a folder that holds mnist/"):
        reproduce("priority", "--out", tmp_path)
    (tmp_path / "journal").write_text("{}\nnot json\n")
    with pytest.raises(InputError, match="is damaged"):
        Journal(tmp_path / "journal", {})


@pytest.mark.slow
def test_the_bound_on_lda(data_dir, tmp_path):
    options = "--model", "lda-reuters", "--trials", 2, "--examples", 200
    reproduce("bounds", "--data", data_dir, "--out", tmp_path, *options)
    found = results(tmp_path)["lda-reuters"]
    assert 0 < found["rate"] < 1
    assert min(found["faults"]["reset"]["bounds"]) > 0
