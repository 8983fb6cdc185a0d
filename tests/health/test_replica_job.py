"""Replicas that differ between real processes."""

import replica_worker
from jobs import deadline

from perturbax.launch.processes import forked
from perturbax.launch.supervisor import Supervisor


def test_three_ranks_name_the_odd_one_and_save_the_majoritys_copy_or_all_raise(tmp_path):
    launch = forked(log := tmp_path / "log", replica_worker.main, tmp_path)
    status = Supervisor(launch, 3, print, "abort", hang_timeout=300, tick=deadline(300)).run()
    assert status == 0, log.read_text()[-6000:]
