"""Jobs of two real processes with two devices each, whose scripts make their own assertions."""

import pair_worker
import pytest
from jobs import deadline

from perturbax.launch.processes import forked
from perturbax.launch.supervisor import Supervisor


@pytest.mark.parametrize(
    "script",
    [
        "mistakes",
        "policies",
        "notice_with_a_handler_and_two_managers",
        "a_data_worker_dies_of_the_notice",
    ],
)
def test_a_script(tmp_path, script):
    launch = forked(log := tmp_path / "log", pair_worker.main, script, tmp_path)
    status = Supervisor(launch, 2, print, "abort", hang_timeout=300, tick=deadline(200)).run()
    assert status == 0, log.read_text()[-6000:]
