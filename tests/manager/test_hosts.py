"""Real deaths in jobs of four processes. A killed host's snapshots are always deleted."""

import numpy as np
import pytest
from jobs import run_job
from states import assert_same_bits

STEPS, FEW_STEPS = 80, 32


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return run_job(folder, 4, steps=STEPS, dumps=[6, 11, FEW_STEPS])


def assert_exact_recoveries(job, clean, restarts):
    for restart in restarts:
        for rank in range(4):
            notes = job.notes(restart, rank)
            assert notes["source"] == "checksums"
            assert notes["durable_boxes"] == []
            assert notes["extra"] == {"position": 1000 * rank + notes["step"]}
            assert not notes["ever_approximate"]
    assert_same_bits(job.state("final"), clean.state(f"step-{FEW_STEPS}"))


@pytest.mark.slow
def test_a_generation_is_little_more_than_the_code_needs(clean):
    state = sum(x.nbytes for x in clean.state("final").values())
    files = [path for path in (clean.folder / "local").rglob("*") if path.is_file()]
    assert len(files) == 2 * 4
    assert 4 / 3 * state < sum(path.stat().st_size for path in files) / 2 <= 1.05 * 4 / 3 * state


def test_any_one_rank_can_die(tmp_path, clean):
    # The second death comes one step after a recovery.
    job = run_job(tmp_path, 4, "0@5 1@6 2@20 3@30", {"max_restarts": 4}, steps=FEW_STEPS)
    assert_exact_recoveries(job, clean, range(1, 5))
    assert [job.notes(n)["step"] for n in range(1, 5)] == [5, 6, 20, 30]
    assert [job.notes(n)["lost_hosts"] for n in range(1, 5)] == [[f"host-{n}"] for n in range(4)]
    assert "Rank 0 (host-0) was killed after step 5" in job.output
    assert "Restored step 5 from checksums (exact); lost host-0." in job.output


def test_survivors_restart_in_place_with_the_same_bits(tmp_path, clean):
    # A whole host, rank 0's whole host, and then only a child, in the middle of a snapshot.
    supervisor, faults = {"in_place": True}, {"2,3": "die_in_snapshot@20"}
    job = run_job(tmp_path, 4, "2@5 0@11", supervisor, steps=FEW_STEPS, faults=faults)
    assert_exact_recoveries(job, clean, [1, 2, 3])
    keepers = [[job.notes(n, rank)["parent"] for rank in range(4)] for n in range(4)]
    assert np.argwhere(np.diff(keepers, axis=0)).tolist() == [[0, 2], [1, 0]]
    assert "Restart 2 of 3, replacing rank 0." in job.output


def test_two_can_die_and_ranks_can_move(tmp_path, clean):
    hosts = {"1": ["host-3", "new-a", "host-1", "new-b"]}
    job = run_job(tmp_path, 4, "0,2@7", steps=FEW_STEPS, manager={"tolerate": 2}, hosts=hosts)
    assert_exact_recoveries(job, clean, [1])
    assert job.notes(1)["lost_hosts"] == ["host-0", "host-2"]


@pytest.mark.slow
def test_deaths_in_a_snapshot_and_a_recovery_and_a_hang(tmp_path, clean):
    faults = {"0,1": "die_in_snapshot@8", "1,1": "die_in_recovery", "2,3": "stop@12"}
    job = run_job(tmp_path, 4, "", {"hang_timeout": 10}, steps=FEW_STEPS, faults=faults)
    assert_exact_recoveries(job, clean, [2, 3])
    assert job.notes(2)["step"] in (7, 8)
    assert "Rank 1 (host-1) was killed by SIGKILL" in job.output
    assert "Rank 3 (host-3) hung" in job.output


@pytest.mark.slow
def test_with_too_many_lost_survivors_keep_their_shards(tmp_path, clean):
    settings = {"manager": {"patch_every": 4}, "waits": [1, 8, 28]}
    job = run_job(tmp_path, 4, "1,2@11 all@30", steps=STEPS, **settings)
    for rank in range(4):
        notes = job.notes(1, rank)
        assert (notes["source"], notes["step"], notes["stale_steps"]) == ("partial", 11, 3)
        assert notes["lost_hosts"] == ["host-1", "host-2"]
        assert notes["lost_fraction"] == pytest.approx(0.5, abs=0.02)
        assert notes["extra"] == {"position": 1000 * rank + 11}
        own = [[24 * rank, 24 * rank + 24], [0, 512]]
        assert [b for b in notes["durable_boxes"] if len(b) == 2] == [own] * 3 * (rank in (1, 2))
    restored, expected = job.state("restored-1"), clean.state("step-11")
    for name, x in restored.items():
        if x.shape == (96, 512):
            np.testing.assert_array_equal(x[:24], expected[name][:24])
            np.testing.assert_array_equal(x[72:], expected[name][72:])
            assert not np.array_equal(x[24:72], expected[name][24:72])
        elif x.shape != (512,):  # Counters, and keys even though they are sharded.
            np.testing.assert_array_equal(x, expected[name])
    notes = job.notes(2)
    assert (notes["source"], notes["step"], len(notes["lost_hosts"])) == ("patches", 28, 4)
    assert job.state("restored-2")["step"] == 28
    assert notes["ever_approximate"]
    assert notes["loss"] < 1.25 * clean.notes()["loss"]


@pytest.mark.slow
def test_shrinking_and_growing_again_keep_every_bit(tmp_path, clean):
    job = run_job(tmp_path, 4, "1@6", {"mode": "shrink"}, steps=9)
    notes = job.notes(1, 2)
    assert (notes["source"], notes["lost_hosts"], notes["extra"]) == ("checksums", ["host-1"], None)
    assert notes["extras"] == [{"position": 1000 * rank + 6} for rank in range(4)]
    assert notes["durable_boxes"] == []
    assert not (tmp_path / "notes-1-3.json").exists()
    assert_same_bits(job.state("restored-1"), clean.state("step-6"))
    shrunk = job.state("final")
    job = run_job(tmp_path, 4, steps=10)
    assert (job.notes()["source"], job.notes()["step"]) == ("local", 9)
    assert_same_bits(job.state("restored-0"), shrunk)


@pytest.mark.slow
def test_hosts_with_several_processes_and_devices(tmp_path):
    hosts = {"0": ["a", "a", "b"], "1": ["c", "b", "c"]}  # Host a does not come back.
    job = run_job(tmp_path, 3, "0@5", steps=6, devices=2, hosts=hosts, dumps=[5])
    assert (job.notes(1)["source"], job.notes(1)["lost_hosts"]) == ("checksums", ["a"])
    assert_same_bits(job.state("restored-1"), job.state("step-5"))
