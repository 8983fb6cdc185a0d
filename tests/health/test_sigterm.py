"""A preemption notice saves the step and stops every Manager, or a warning says that it cannot."""

import gc
import multiprocessing
import signal
import subprocess
import sys
import threading
import time
import weakref

import jax.numpy as jnp
import pytest
from disks import LAST_OF_A_FULL, before_writes, no_space
from runs import assert_loads, full_steps, manager, save
from states import small

import perturbax as px
from perturbax.health import process
from perturbax.manager._capturing import Capturing


def notice():
    signal.raise_signal(signal.SIGTERM)


@pytest.fixture(autouse=True)
def heard():
    """The script's own handler, which also keeps a notice that is passed on from ending pytest."""
    calls = []
    before = signal.signal(signal.SIGTERM, lambda *_: calls.append(1))
    yield calls
    signal.signal(signal.SIGTERM, before)


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    """Without the Managers that other tests have left open."""
    monkeypatch.setattr(process, "engines", [])


def test_every_open_manager_stops_and_the_handler_comes_back(tmp_path, heard):
    before = signal.getsignal(signal.SIGTERM)
    with manager(tmp_path / "a") as a, manager(tmp_path / "b") as b, manager(tmp_path / "c") as c:
        b.save(1, small(1))
        a.save(1, small(1))
        notice()
        for each in a, b, c:
            assert not each.should_stop
            each.save(2, small(2))
            assert each.should_stop
    for name in "abc":
        assert_loads(tmp_path / name, 2)
    assert (signal.getsignal(signal.SIGTERM), heard) == (before, [1])
    with manager(tmp_path / "later") as later:
        later.save(1, small(1))
        assert not later.should_stop


def interrupt_a_save(job, number, monkeypatch):
    """Save step 2, with a signal while the Manager is capturing it."""
    signals, take = [number], Capturing.take

    def interrupted(*arguments):
        if signals:
            signal.pthread_kill(threading.main_thread().ident, signals.pop())
            time.sleep(0.05)
        return take(*arguments)

    monkeypatch.setattr(Capturing, "take", interrupted)
    job.save(2, small(2), force=True)


def test_a_handler_that_saves_and_exits_may_come_in_the_middle_of_a_save(tmp_path, monkeypatch):
    def handler(*_):
        job.save(3, small(3), force=True)
        job.wait()
        sys.exit(75)

    signal.signal(signal.SIGTERM, handler)
    with pytest.raises(SystemExit, match="75"), manager(tmp_path) as job:
        job.save(1, small(1))
        interrupt_a_save(job, signal.SIGTERM, monkeypatch)
    assert {2, 3} <= {*full_steps(tmp_path)}
    assert_loads(tmp_path, 3)


def test_a_handler_of_another_signal_may_save_there_too(tmp_path, monkeypatch, request):
    before = signal.signal(signal.SIGUSR1, lambda *_: job.save(3, small(3), force=True))
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))
    with manager(tmp_path) as job:
        job.save(1, small(1))
        interrupt_a_save(job, signal.SIGUSR1, monkeypatch)
    for step in 2, 3:
        assert_loads(tmp_path, step, step=step)


@pytest.mark.parametrize("chains", [False, True])
def test_a_handler_that_the_script_installs_later_runs_too(tmp_path, chains):
    calls = []
    with manager(tmp_path) as writer:
        writer.save(1, small(1))
        ours = signal.getsignal(signal.SIGTERM)
        theirs = lambda *args: (calls.append(1), chains and ours(*args))  # noqa: E731
        signal.signal(signal.SIGTERM, theirs)
        writer.save(2, small(2))
        notice()
        writer.save(3, small(3))
        assert writer.should_stop and calls == [1]
    assert signal.getsignal(signal.SIGTERM) == theirs
    assert_loads(tmp_path, 3)


@pytest.mark.parametrize(("step", "num_written"), [(2, 2), (10, 2)])
def test_a_long_evaluation_can_call_save_again(tmp_path, step, num_written):
    with manager(tmp_path) as writer:
        writer.save(1, small(1))
        for n in range(6):
            if n == 3:
                notice()
            writer.save(step, small(step), extra=None if n else "row")
            assert writer.should_stop == (n >= 3)
    assert writer.metrics["full/count"] == writer.metrics["save/count"] == num_written
    assert assert_loads(tmp_path, step).extra == "row"


def test_preemptions_push_out_nothing_that_fell_due(tmp_path):
    save(tmp_path, [100, 200], full_every=100, keep=2)
    for step in range(201, 209, 2):
        with manager(tmp_path, full_every=100, keep=2) as writer:
            writer.restore(small(0))
            writer.save(step, small(step))
            notice()
            writer.save(step + 1, small(step + 1))
    assert full_steps(tmp_path) == [100, 200, 207, 208]


def test_an_earlier_failed_write_does_not_cost_the_last_step(tmp_path, monkeypatch):
    failures = [no_space]
    before_writes(LAST_OF_A_FULL, lambda: failures and failures.pop()(), monkeypatch.setattr)
    with manager(tmp_path) as writer:
        writer.save(1, small(1))
        notice()
        writer.save(2, small(2))
        assert writer.should_stop and writer.metrics["full/errors"] == 1
    assert_loads(tmp_path, 2)


def test_if_the_last_write_fails_it_raises_and_does_not_say_stop(tmp_path, monkeypatch):
    with manager(tmp_path) as writer:
        writer.save(1, small(1))
        writer.wait()
        notice()
        with monkeypatch.context() as patched, pytest.raises(px.StorageError, match="No space"):
            before_writes(LAST_OF_A_FULL, no_space, patched.setattr)
            writer.save(2, small(2))
        assert not writer.should_stop


def test_no_array_is_kept_alive_between_saves(tmp_path):
    with manager(tmp_path) as writer:
        for step in 1, 2:
            writer.save(step, {"w": (w := jnp.full(8, step))})
            alive = weakref.ref(w)
            del w
            gc.collect()
            assert alive() is None


def test_a_manager_on_another_thread_warns_unless_one_on_the_main_thread_listens(tmp_path):
    def save_on_a_thread(writer, step):
        (thread := threading.Thread(target=writer.save, args=(step, small(step)))).start()
        thread.join()

    with manager(tmp_path / "a") as a, pytest.warns(UserWarning, match="only the main thread"):
        save_on_a_thread(a, 1)
    with manager(tmp_path / "b") as b, manager(tmp_path / "c") as c:
        b.save(1, small(1))
        save_on_a_thread(c, 1)
        notice()
        save_on_a_thread(c, 2)
        assert c.should_stop


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_can_be_ended_at_once(tmp_path):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with manager(tmp_path) as writer:
        writer.save(1, small(1))
        writer.wait()
        for delay in 0, 0.2:
            worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
            worker.start()
            time.sleep(delay)
            worker.terminate()
            worker.join()
            assert worker.exitcode == -signal.SIGTERM
        writer.save(2, small(2))
        assert not writer.should_stop


SCRIPT = """
import os, signal, sys, time, jax.numpy as jnp, perturbax as px
from perturbax.health import _process
_process._LEAST_PATIENCE = 1.0

def run(name):
    with px.Manager(f"{sys.argv[1]}/{name}", full_every=100) as manager:
        for step in range(1, 10):
            manager.save(step, state := jnp.full(3, step))
            if name == "breaks" and manager.should_stop:
                break
            if step == (9 if name == "finishes" else 5):
                signal.raise_signal(signal.SIGTERM)
                time.sleep(60 * (name == "stalls"))
                while name == "asks":
                    manager.should_save(step)

for name in sys.argv[2:]:
    if os.fork() == 0:
        try:
            run(name)
        except SystemExit as end:
            os._exit(end.code)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_the_process_ends_whatever_the_loop_does_about_the_notice(tmp_path):
    ends = {"breaks": (0, 6), "ignores": (75, 6), "stalls": (75, 5), "finishes": (75, 9)}
    ends["asks"] = 75, 5
    statuses = subprocess.check_output([sys.executable, "-uc", SCRIPT, tmp_path, *ends]).split()
    for status, (name, expected) in zip(statuses, ends.items(), strict=True):
        state, report = px.load(tmp_path / name)
        assert (int(status), report.step, state[0]) == (*expected, expected[1]), name


def test_a_handler_that_is_put_in_for_a_while_is_gone_afterwards(tmp_path):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with pytest.raises(SystemExit, match="75"), manager(tmp_path) as writer:
        writer.save(1, small(1))
        before = signal.signal(signal.SIGTERM, lambda *_: None)
        writer.save(2, small(2))
        signal.signal(signal.SIGTERM, before)
        notice()
        for step in 3, 4:
            writer.save(step, small(step))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert_loads(tmp_path, 3)
