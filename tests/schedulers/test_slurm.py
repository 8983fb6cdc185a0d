"""examples/cluster/slurm.sbatch, as it is, under a real Slurm: two ranks and a spare node."""

import re
import shutil
import sys
from typing import NamedTuple

import jax
import numpy as np
import psutil
import pytest
from schedulers.programs import ROOT, until
from schedulers.slurm import Slurm

import perturbax as px

STEPS = 200
PACED = ROOT / "tests" / "schedulers" / "paced.py"
OVER = "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"


class Rank(NamedTuple):
    step: int
    node: str
    pid: int  # On that node, of the process that trains.


class Job:
    def __init__(self, slurm, folder, *options, **variables):
        self.slurm, self.folder = slurm, folder
        (folder / "slow").touch()
        script = ["examples/cluster/slurm.sbatch", PACED, folder / "run", STEPS]
        options = "--parsable", "--nodes=3", f"--output={folder}/output", *options
        self.id = slurm.run("sbatch", *options, *script, POLL_SECONDS="2", **variables)

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S*)", self.slurm.run("scontrol", "show", "job", self.id))[1]

    def ranks(self):
        try:
            notes = [(self.folder / f"step-{rank}").read_text().split() for rank in (0, 1)]
        except FileNotFoundError:
            return []
        return [Rank(int(step), node, int(pid)) for step, node, pid in notes]

    def process(self, rank):
        return self.slurm.processes(rank.node)[rank.pid]

    def in_memory(self, ranks):
        """Whether any of their nodes has this job's snapshots in /dev/shm."""
        folder = f"/dev/shm/perturbax-job-{self.id}"
        return any(self.slurm.path_on(rank.node, folder).exists() for rank in ranks)

    def keepers(self):
        return [self.process(rank).parent() for rank in self.ranks()]

    def num_keepers(self):
        """Those that have finished their imports, and listen."""
        listening = self.slurm.run("ss", "--no-header", "--listening", "--tcp", "--processes")
        pids = map(int, re.findall(r'"python",pid=(\d+)', listening))
        return len({pid for pid in pids if psutil.Process(pid).parent().name() == "slurmstepd"})

    def training(self, *, starts):
        """The ranks, once they have restored this often and then done a few steps."""

        def find():
            assert self["JobState"] not in OVER, self.output
            if not (ranks := self.ranks()) or len(found := self.starts()) < 2 * starts:
                return None
            is_new = all(rank.step > max(self._reached, int(found[-1][0])) + 3 for rank in ranks)
            return ranks if is_new else None

        self._reached = max((rank.step for rank in self.ranks()), default=0)
        return until(find, f"start {starts}; see {self.folder}/output")

    def starts(self):
        found = re.findall(r"Restored (?:nothing|step (\d+) from (\w+) \((\w+)\))", self.output)
        return [(step or "0", *how) for step, *how in found]

    def assert_resumed(self, source, before):
        """The last start was exact, and from no earlier than the snapshot behind `before`."""
        step, *how = self.starts()[-1]
        assert how == [source, "exact"], self.output
        assert int(step) >= min(rank.step for rank in before) - 2, self.output

    def end(self):
        until(lambda: self["JobState"] in OVER, f"the job to end; see {self.folder}/output")
        return self["JobState"], self["ExitCode"]

    def assert_finishes(self, expected, *, requeues):
        (self.folder / "slow").unlink()
        assert self.end() == ("COMPLETED", "0:0"), self.output
        assert int(self["Restarts"]) == requeues
        state, report = px.load(self.folder / "run")
        assert report.step == STEPS
        jax.tree.map(np.testing.assert_array_equal, state, expected)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Slurm(tmp_path_factory.mktemp("slurm")) as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster):
    cluster.run("scancel", "--me", "--full", "--signal=KILL")
    cluster.repair()
    return cluster


@pytest.fixture(scope="module")
def expected(cluster, tmp_path_factory):
    """The final state of an undisturbed run: one step of two tasks, which find each other."""
    folder = tmp_path_factory.mktemp("undisturbed")
    cluster.run("srun", "--nodes=2", sys.executable, "examples/flax_linen.py", folder, STEPS)
    state, report = px.load(folder)
    assert (report.step, len(report.extras)) == (STEPS, 2)
    return state


def lose(slurm, node):
    """A node dies, and a health check tells Slurm, which saves the wait for SlurmdTimeout."""
    slurm.switch_off(node)
    slurm.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=dead")


def test_a_process_that_is_killed_comes_back_as_the_spare(expected, slurm, tmp_path):
    job = Job(slurm, tmp_path)
    ranks, keepers = job.training(starts=1), job.keepers()

    job.process(ranks[1]).kill()
    before, ranks = ranks, job.training(starts=2)
    job.assert_resumed("local", before)
    assert job.keepers() == keepers

    for starts, victim in enumerate([1, 0], 3):
        until(lambda: job.num_keepers() == 3, "a spare")
        keepers[victim].kill()
        before, ranks = ranks, job.training(starts=starts)
        job.assert_resumed("checksums", before)
        assert ranks[victim].node not in [rank.node for rank in before]
        survivor, keepers = keepers[1 - victim], job.keepers()
        assert keepers[1 - victim] == survivor

    assert job.in_memory(ranks)
    job.assert_finishes(expected, requeues=0)
    assert not job.in_memory(ranks)


def test_a_spare_takes_over_from_a_node_that_falls_silent(expected, slurm, tmp_path):
    job = Job(slurm, tmp_path)
    before, keepers = job.training(starts=1), job.keepers()
    slurm.switch_off(before[1].node)
    ranks = job.training(starts=2)
    job.assert_resumed("checksums", before)
    assert job.keepers()[0] == keepers[0]
    assert ranks[1].node == job["BatchHost"]

    # There is no second spare. The nodes that are left, and a new one, get the next allocation.
    until(lambda: f"{before[1].node} is lost" in job.output, "Slurm to notice")
    slurm.switch_on(before[1].node)
    lose(slurm, ranks[0].node)
    job.training(starts=3)
    assert "Too few nodes are left" in job.output
    job.assert_finishes(expected, requeues=1)


def test_the_loss_of_rank_0s_node_or_of_the_batch_host(expected, slurm, tmp_path):
    job = Job(slurm, tmp_path, "--nodes=4", SPARES="2")
    before, keepers = job.training(starts=1), job.keepers()
    lose(slurm, before[0].node)
    ranks = job.training(starts=2)
    job.assert_resumed("checksums", before)
    assert job.keepers()[1] == keepers[1]
    assert job["Restarts"] == "0"

    slurm.switch_on(before[0].node)
    lose(slurm, batch_host := job["BatchHost"])
    until(lambda: job["JobState"] == "PENDING", "the job to be requeued")
    assert px.load(tmp_path / "run")[1].step > max(rank.step for rank in ranks)
    slurm.switch_on(batch_host)
    job.assert_finishes(expected, requeues=1)


@pytest.mark.parametrize("partition", ["normal", "gentle"], ids=["at once", "with grace time"])
def test_a_job_that_is_preempted_saves_and_comes_back(expected, slurm, tmp_path, partition):
    job = Job(slurm, tmp_path, f"--partition={partition}")
    job.training(starts=1)
    slurm.run("srun", "--partition=urgent", "--nodes=4", "--exclusive", "true")
    reached = job.ranks()[0].step
    job.assert_finishes(expected, requeues=1)
    assert {(step, how) for step, _, how in job.starts()[2:]} == {(str(reached), "exact")}


def test_a_job_near_its_time_limit_saves_and_comes_back(expected, slurm, tmp_path):
    job = Job(slurm, tmp_path)
    job.training(starts=1)
    slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=5")
    until(lambda: job["Restarts"] == "1", "the job to be requeued")
    reached = job.ranks()[0].step
    slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    job.assert_finishes(expected, requeues=1)
    assert "The time limit is near" in job.output
    assert {(step, how) for step, _, how in job.starts()[2:]} == {(str(reached), "exact")}


@pytest.mark.parametrize("state", ["TIMEOUT", "CANCELLED"])
def test_a_job_that_slurm_ends_saves_and_is_neither_a_success_nor_revived(slurm, tmp_path, state):
    job = Job(slurm, tmp_path, "--signal=B:CONT@0")  # No warning.
    job.training(starts=1)
    if state == "TIMEOUT":
        slurm.run("scontrol", "update", f"JobId={job.id}", "EndTime=now+1")
    else:
        slurm.run("scancel", job.id)
    slurm.repair()
    assert (*job.end(), job["Restarts"]) == (state, "75:0", "0"), job.output
    assert px.load(tmp_path / "run")[1].step == job.ranks()[0].step < STEPS


def test_a_job_that_has_diverged_is_not_requeued(slurm, tmp_path):
    (tmp_path / "diverged").touch()
    job = Job(slurm, tmp_path)
    assert (*job.end(), job["Restarts"]) == ("FAILED", "87:0", "0"), job.output
    assert "in place." not in job.output


def test_a_bug_fails_the_job_with_its_traceback(slurm, tmp_path):
    (tmp_path / "bug").touch()
    job = Job(slurm, tmp_path, RESTARTS="1")
    assert (*job.end(), job["Restarts"]) == ("FAILED", "1:0", "0"), job.output
    assert "ZeroDivisionError: A bug in the script" in job.output
    assert not job.in_memory(job.ranks())


def test_snapshots_avoid_dev_shm_where_logind_empties_it(expected, slurm, tmp_path):
    (busctl := tmp_path / "busctl").write_text('#!/bin/sh\n[ "$5" = RemoveIPC ] && echo b true\n')
    busctl.chmod(0o755)
    job = Job(slurm, tmp_path, PATH=f"{tmp_path}:{slurm.environ['PATH']}")
    before = job.training(starts=1)
    assert not job.in_memory(before)

    # If they are removed all the same, the next ones are whole.
    for rank in before:
        shutil.rmtree(slurm.path_on(rank.node, f"/tmp/perturbax-job-{job.id}/{rank.node}"), True)
    before = job.training(starts=1)
    starts = len(job.starts()) // 2
    job.process(before[0]).kill()
    job.training(starts=starts + 1)
    job.assert_resumed("local", before)
    job.assert_finishes(expected, requeues=0)
