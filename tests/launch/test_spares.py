"""Jobs with `sizes`, with real processes on loopback and the test as the scheduler."""

import os
import runpy
import signal
import sys
from pathlib import Path

import keepers
import numpy as np
import pytest
from keepers import until

import perturbax as px
from perturbax.launch.processes import Kill, forked
from perturbax.launch.supervisor import Supervisor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Restarts in place need Linux.")

ID = {"PERTURBAX_JOB_ID": "a test"}
RANK = "note['rank'] = jax.process_index()\n"


def numbers(lives):
    return [life["number"] for life in lives]


def test_a_spare_takes_rank_0s_seat_and_then_the_job_shrinks(make):
    job = make(4, "", RANK, sizes=(3, 2)).start(**ID)
    first = job.seats(0, 3)
    os.kill(first[0]["keeper"], signal.SIGKILL)
    second = job.seats(1, 3)
    os.kill(second[1]["keeper"], signal.SIGKILL)
    assert list(map(numbers, (first, second, job.seats(2, 2)))) == [[0, 1, 2], [3, 1, 2], [3, 2]]
    job.tell(2, "")
    assert job.statuses() == [-9, -9, 0, 0]


TRAIN = """
with px.Manager(folder / "run", full_every=10**6) as manager:
    step = manager.restore({"x": np.zeros(3)})[1].step
    print(f"{jax.process_count()} ranks go on from step {step}.")
    while not manager.should_stop and jax.process_count() == 2:
        time.sleep(0.02)
        manager.save(step := step + 1, {"x": np.zeros(3)})
        (folder / "is-training").touch()
        multihost_utils.sync_global_devices("step")
if manager.should_stop:
    print(f"Stopped at step {step}.")
    sys.exit(75)
"""


def test_a_job_saves_and_grows_when_process_0_comes_back_and_that_is_no_failure(make):
    before = "keeper._rules.seconds_before_growing = lambda *_: 0\n"
    before += "from jax.experimental import multihost_utils"
    job = make(3, before, f"{RANK}if restart: exec({TRAIN!r})", sizes=(3, 2), restarts=1)
    os.kill(job.start(**ID).seats(0, 3)[0]["keeper"], signal.SIGKILL)
    until((job.folder / "is-training").exists)
    assert numbers(job.start(0, **ID).seats(2, 3)) == [2, 1, 0]
    job.tell(2, "")
    assert job.statuses() == [0, 0, 0]
    step = px.history(job.folder / "run")[-1].step
    assert job.output.count(f"Stopped at step {step}.") == 2
    assert job.output.count(f"3 ranks go on from step {step}.") == 3
    assert px.incidents(job.folder / "run")[-1].cause.endswith("to grow from 2 to 3 ranks.")


@pytest.mark.parametrize("status", [0, px.errors.DIVERGED_STATUS])
def test_spares_exit_as_the_job_does(make, status):
    job = make(2, "", f"os._exit({status})", sizes=[1]).start(**ID)
    assert job.statuses() == [status, status]
    assert "Restart" not in job.output


BAD_REPLICA = """
from types import SimpleNamespace
from perturbax.launch._child import note_steps
note_steps()(SimpleNamespace(step=1, bad_hosts=("h0",)))
signal.signal(signal.SIGTERM, lambda *_: os._exit(75))
"""


def test_a_bad_host_becomes_a_spare_and_as_the_hub_lets_the_ranks_save_before_it_leaves(make):
    job = make(3, "", RANK + BAD_REPLICA, sizes=[1])
    for number in range(3):
        job.start(number, PERTURBAX_HOST=f"h{number}", **ID)
    first = job.seats(0, 1)
    job.tell(0, "1 / 0")
    assert numbers(first + job.seats(1, 1)) == [0, 1]
    os.kill(first[0]["keeper"], signal.SIGTERM)
    assert (job.ranks[0].wait(), numbers(job.seats(2, 1))) == (75, [1])
    assert job.output.count("in place.") == 1


def test_what_sizes_need_is_named(make):
    for options, variables, words in [
        ({"sizes": [2]}, {}, "`sizes` needs a job id"),
        ({"sizes": [4, 3]}, ID, "Start at least 3, or add 2 to `sizes`"),
        ({"sizes": [2], "restarts": 0}, ID, "Pass `restarts` too"),
    ]:
        job = make(2, **options).start(0, **variables)
        assert job.statuses() == [1]
        assert words in job.output


DRILL = """
with px.Manager(folder / "run", full_every=1) as manager:
    for step in range(manager.restore({"x": np.zeros(3)})[1].step + 1, 7):
        manager.save(step, {"x": np.zeros(3)})
os._exit(0)
"""


def test_a_drill_kills_whoever_has_the_rank(tmp_path):
    launch, said = forked(tmp_path / "log", keepers.main, tmp_path, "", DRILL, {}), []
    kills = [Kill(2, (0,)), Kill(4, (0,))]
    assert Supervisor(launch, 4, said.append, "shrink", kills=kills, sizes=(1,)).run() == 0
    assert [line.split(" (")[0] for line in said] == ["Process 0", "Process 1"]
    assert px.history(tmp_path / "run")[-1].step == 6


GRAIN = Path(__file__).parents[2] / "examples" / "grain_input.py"


def test_the_grain_example_keeps_its_batches_when_the_size_changes(tmp_path, monkeypatch):
    def train(steps):
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "run"), str(steps)])
        return runpy.run_path(str(GRAIN))

    train(3)
    script = f"sys.argv = ['', f'{{folder}}/run', '6']; import runpy; runpy.run_path('{GRAIN}')"
    job = keepers.Job(tmp_path, 2, "", script, restarts=1).start()
    try:
        job.tell(0, "")
        assert job.statuses() == [0, 0]
    finally:
        job.end()
    assert job.output.count("Restored step 3") == 2
    names, expected = train(9), np.zeros((64, 16))
    for step in range(9):
        rows = [names["order"][n] for n in range(32 * step, 32 * step + 32)]
        x, y = names["inputs"][rows], names["targets"][rows]
        expected -= x.T @ (x @ expected - y) / y.size
    np.testing.assert_allclose(names["params"]["w"], expected, atol=1e-5)
