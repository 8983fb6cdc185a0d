"""The jobs of a patch run on all cores, and take little memory while they wait."""

import os
import threading

import pytest

from perturbax.threads import on_all_cores


@pytest.fixture(params=[1, 3])
def cores(request, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(request.param), raising=False)
    return request.param


def test_as_many_jobs_run_at_once_as_there_are_cores(cores):
    meeting, threads, ahead = threading.Barrier(cores, timeout=60), [], []

    def job():
        meeting.wait()
        threads.append(threading.get_ident())

    def jobs():
        for n in range(10 * cores):
            ahead.append(n - len(threads))
            yield job

    on_all_cores(jobs())
    assert len(threads) == 10 * cores and len(set(threads)) == cores
    assert max(ahead) < cores


def test_a_failure_stops_endless_jobs_and_reaches_the_caller(cores):
    def jobs():
        yield lambda: 1 / 0
        while True:
            yield lambda: None

    with pytest.raises(ZeroDivisionError):
        on_all_cores(jobs())


def test_a_failure_in_making_a_job_reaches_the_caller(cores):
    def jobs():
        yield from [lambda: None] * 9
        raise MemoryError

    with pytest.raises(MemoryError):
        on_all_cores(jobs())
