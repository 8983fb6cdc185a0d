"""Jobs of two real processes with two devices each, whose scripts make their own assertions."""

import numpy as np
import pair_worker
import pytest
from jobs import deadline

import perturbax as px
from perturbax.launch.processes import forked
from perturbax.launch.supervisor import Supervisor


@pytest.mark.parametrize(
    "script",
    [
        "mistakes",
        pytest.param("policies", marks=pytest.mark.slow),
        "metrics_and_asking",
        "notice_with_a_handler_and_two_managers",
        "a_data_worker_dies_of_the_notice",
        "a_chain_goes_on",
        "in_one_job",
        "notice_beside_orbax",
        "notice_with_an_early_handler",
        pytest.param("automatic_intervals", marks=pytest.mark.slow),
    ],
)
def test_a_script(tmp_path, script):
    run(tmp_path, script)


def test_each_rank_gets_its_own_back_and_another_number_of_ranks_is_refused(tmp_path):
    run(tmp_path, "per_host")
    manager = px.Manager(tmp_path / "bad", full_every=1)
    template = {"w": np.zeros((4, 256), np.float32), "mine": px.PerHost({"size": 0})}
    with pytest.raises(px.InputError, match="`PerHost` that 2 ranks saved .* this job has 1"):
        manager.restore(template)
    assert manager.restore({"w": template["w"]}, allow_unused=True)[1].step == 1
    assert px.load(tmp_path / "bad")[0]["mine"]["per_host"]["size"].tolist() == [1, 2]


def run(tmp_path, script):
    launch = forked(log := tmp_path / "log", pair_worker.main, script, tmp_path)
    status = Supervisor(launch, 2, print, "abort", hang_timeout=300, tick=deadline(200)).run()
    assert status == 0, log.read_text()[-6000:]
