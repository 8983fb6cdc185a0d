"""The durable level across two real processes."""

import re

import jax
import numpy as np
import optax
import pytest
from jobs import run_job
from states import assert_same_bits

import perturbax as px


def test_each_process_writes_its_own_shards_and_any_mesh_reads_them(tmp_path):
    settings = {"devices": 2, "local": False, "offload": True, "manager": {"patch_every": 2}}
    job = run_job(tmp_path, 2, "1@9", steps=10, dumps=[8], waits=[8], **settings)
    assert (job.notes(1, 1)["source"], job.notes(1, 1)["extra"]) == ("patches", {"position": 1008})
    restored, true = job.state("restored-1"), job.state("step-8")
    np.testing.assert_allclose(restored["params.w"], true["params.w"], atol=0.03)
    assert_same_bits(restored["keys"], true["keys"])

    half = 3 * true["params.w"].nbytes / 2
    for rank in 0, 1:
        files = (tmp_path / "run/1/default" / f"ocdbt.process_{rank}").rglob("*")
        assert half <= sum(path.stat().st_size for path in files if path.is_file()) < 1.1 * half
        assert len(list((tmp_path / "run/patches").glob(f"rank{rank}/*-8"))) == 1

    params = {"w": np.zeros((96, 512), np.float32), "shared": np.zeros(512, np.float32)}
    template = {
        "params": params,
        "opt": optax.adamw(optax.constant_schedule(1.0)).init(params),
        "keys": jax.random.split(jax.random.key(0), 24),
        "step": np.int32(0),
    }
    reader = px.Manager(tmp_path / "run", full_every=1, policy=px.checkpoint.delta(4))
    with pytest.warns(UserWarning, match="report.extras"):
        alone, report = reader.restore(template, step=8)
    assert (report.extra, len(report.extras)) == (None, 2)
    assert_same_bits(alone["params"]["w"], restored["params.w"])
    assert_same_bits(alone["opt"][0].nu["w"], restored["opt.0.nu.w"])


@pytest.mark.slow
def test_a_stalled_rank_is_named_within_the_timeout(tmp_path):
    settings = {"manager": {"timeout": 15}, "faults": {"0,1": "stall@3"}}
    job = run_job(
        tmp_path, 2, "", {"mode": "abort", "hang_timeout": 300}, expect=1, steps=5, **settings
    )
    ((step, kind, message),) = job.notes()["errors"]
    assert (step, kind) == (3, "PeerError")
    assert re.match(r"Waited up to 15 s for rank 1 to reach the next save", message)
    assert "Aborting" in job.output


def test_an_exit_during_a_save_is_named_and_commits_nothing(tmp_path):
    settings = {"local": False, "manager": {"full_every": 4}, "waits": [4, 8]}
    job = run_job(tmp_path, 2, steps=9, faults={"0,1": "die_in_checkpoint@8"}, **settings)
    assert "Rank 1 (host-1) exited with status 3" in job.output
    assert (job.notes(1)["source"], job.notes(1)["step"]) == ("full", 4)


def test_one_ranks_full_disk_and_a_newer_writer_fail_all_ranks_together(tmp_path):
    settings = {"manager": {"patch_every": 2}, "go_on": True, "waits": [1, 2, 4, 6, 8]}
    faults = {"0,1": "disk_full@4", "0,0": "take_over@7"}
    job = run_job(tmp_path, 2, steps=8, faults=faults, **settings)
    first, second = job.notes(0, 0)["errors"], job.notes(0, 1)["errors"]
    assert [error[0] for error in first] == [error[0] for error in second] == [4, 8]
    assert "rank 1" in first[0][2] and "No space left" in second[0][2]
    assert first[1][1] == second[1][1] == "SupersededError"
    commits = sorted(path.name.split(".")[2] for path in tmp_path.glob("run/commits/*.commit"))
    assert commits == ["full-1", "full-5", "patch-2", "patch-6"]


def test_a_notice_to_one_rank_saves_one_step_on_all(tmp_path):
    job = run_job(tmp_path, 2, steps=500, local=False, pause=0.02, faults={"0,1": "preempt@5"})
    stopped = job.notes(0, 0)["stopped"]
    assert 5 <= stopped == job.notes(0, 1)["stopped"] < 500
    final = job.state("final")
    job = run_job(tmp_path, 2, steps=0, local=False)
    assert (job.notes()["source"], job.notes()["step"]) == ("full", stopped)
    assert_same_bits(job.state("restored-0"), final)
    assert job.notes()["lost_hosts"] == []
