"""Restarts in place, with real processes on loopback and the test as the scheduler."""

import functools
import os
import random
import shutil
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from keepers import is_gone, until

import perturbax as px

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Restarts in place need Linux.")


def pids(lives, kind):
    return [life[kind] for life in lives]


def test_survivors_stay_whoever_dies(make):
    stuck = (
        "note['worker'] = subprocess.Popen(['sleep', '600'], env={}, start_new_session=True).pid\n"
        "note['draw'] = random.random()"
    )
    living = stuck + "; print(f'life {restart}')"  # One write, which other ranks cannot split.
    job = make(3, "random.seed(5); print('loading')", living).start()
    deaths = [("child", 1), ("child", 0), ("keeper", 2), ("keeper", 0)]
    for restart, (kind, victim) in enumerate(deaths):
        before = job.lives(restart)
        os.kill(before[victim][kind], signal.SIGKILL)
        if kind == "keeper":
            until(functools.partial(is_gone, before[victim]["worker"]))
            job.start(victim)
        after = job.lives(restart + 1)
        stayed = [a["keeper"] == b["keeper"] for a, b in zip(before, after, strict=True)]
        assert stayed == [kind == "child" or rank != victim for rank in range(3)]
        assert all(is_gone(x[name]) for x in before for name in ("child", "worker") if name in x)
        assert pids(after, "draw") == [random.Random(5).random()] * 3
    job.tell(len(deaths), "")
    assert job.statuses() == [0, 0, 0]
    assert all(is_gone(life["worker"]) for life in after)
    assert job.output.count("loading") == 3 + 2
    assert [job.output.count(f"life {n}") for n in range(5)] == [3] * 5
    assert "Rank 2 is gone. Restart 3 of 9, in place." in job.output
    assert job.output.count("of 9, in place.") == 4


def test_a_silent_host_is_noticed_and_cannot_take_its_seat_back(make):
    job = make(2, "messages.SILENCE_SECONDS = 3", rejoin_timeout=600).start()
    old = job.lives(0)
    for kind in "keeper", "child":
        os.kill(old[1][kind], signal.SIGSTOP)
    until(lambda: is_gone(old[0]["child"]))
    new = job.start(1).lives(1)
    os.kill(old[1]["keeper"], signal.SIGCONT)
    until(lambda: is_gone(old[1]["child"]))
    job.tell(1, "time.sleep(0.5)")
    assert job.statuses() == [0, 0]
    assert new[0]["keeper"] == old[0]["keeper"]
    assert "Rank 1 has been silent" in job.output
    assert not (job.folder / "life-2-0").exists()


def test_only_the_jobs_own_processes_get_a_seat(make):
    job = make(2, "messages.SILENCE_SECONDS = 5", "note['id'] = os.environ['PERTURBAX_JOB_ID']")
    job.start(PERTURBAX_JOB_ID="ours")
    first = job.lives(0)
    with socket.create_connection(("127.0.0.1", job.port), 60) as line:
        line.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert b"ours" not in line.recv(1000)
    os.kill(first[1]["keeper"], signal.SIGKILL)
    job.options["rejoin_timeout"] = 2
    assert job.start(1, PERTURBAX_JOB_ID="theirs").ranks[1].wait() == 1
    assert "which another job uses" in job.output
    job.options["rejoin_timeout"] = 600
    assert pids(job.start(1, PERTURBAX_JOB_ID="ours").lives(1), "id") == ["ours"] * 2


def test_a_process_whose_seat_is_held_gives_up(make):
    job = make(2, "messages.SILENCE_SECONDS = 3").start()
    job.lives(0)
    assert job.start(1).ranks[1].wait() == 1
    assert "A living process is already rank 1" in job.output
    job.tell(0, "")
    assert [each.wait() for each in job.started] == [0, 0, 1]
    assert "Restart" not in job.output


BUG = """
with px.Manager(folder / "run", full_every=100) as manager:
    for step in range(manager.restore({'x': np.zeros(5000)})[1].step + 1, 9):
        manager.save(step, {"x": np.zeros(5000)})  # Too large to be saved on the way out.
        if step == %s:
            raise KeyError(f"no batch at {time.time()}")
"""


def test_a_bug_at_one_step_ends_the_job_but_bugs_at_others_do_not(make):
    job = make(1, "", BUG % "[5, 6, 7, 8, 8, 8][restart]", restarts=99).start()
    assert job.statuses() == [1]
    assert job.output.count("Traceback") == 6
    assert "Rank 0 failed after step 8 with KeyError: 'no batch" in job.output
    assert "That happened 3 times in a row" in job.output


HANG = """
with px.Manager(folder / "run", full_every=100, hang_timeout=2) as manager:
    for step in range(manager.restore({'x': np.zeros(3)})[1].step + 1, 9):
        manager.save(step, {"x": np.zeros(3)})
        time.sleep(600 * (step == 6 and not restart))
"""


def test_a_hung_child_is_replaced(make):
    job = make(1, "", HANG).start()
    job.tell(1, "")
    assert job.statuses() == [0]
    assert f"exited with status {px.errors.HANG_STATUS} after step 6. Restart 1" in job.output


def test_a_crash_before_any_step_counts_as_a_bug_too(make):
    job = make(1, "", "os._exit(2)", restarts=99).start()
    assert job.statuses() == [2]
    assert job.output.count("in place.") == 2


def test_a_failing_child_waits_for_no_thread_and_leaves_the_keepers_files(make):
    before = "import tempfile, threading; kept = tempfile.TemporaryDirectory(dir=folder)"
    after = "note['is_kept'] = os.path.isdir(kept.name)"
    job = make(1, before, after).start()
    job.tell(0, "1 / 0")
    job.tell(1, "threading.Thread(target=time.sleep, args=[600]).start(); 1 / 0")
    assert job.lives(2)[0]["is_kept"]


def test_a_short_outage_is_waited_out(make):
    before = "keeper._PAUSE_SECONDS = 2"
    after = "assert restart > 1 and time.time() > (folder / 'log').stat().st_mtime + 1"
    job = make(1, before, after).start()
    job.tell(2, "")
    assert job.statuses() == [0]
    assert job.output.count("It begins in 2 s") == 1


def test_open_files_lose_no_line_and_repeat_none(make):
    before = "file = open(folder / 'rows', 'w'); print('header', file=file)"
    job = make(1, before, "print(restart, file=file)").start()
    for restart, end in enumerate(["1 / 0", "file.close(); os._exit(3)", "file.close()"]):
        job.tell(restart, end)
    assert job.statuses() == [0]
    assert (job.folder / "rows").read_text().split() == ["header", "0", "1", "2"]


def test_an_interrupt_ends_the_keeper_as_it_would_python(make):
    job = make(1, "signal.signal(signal.SIGINT, signal.default_int_handler)").start()
    os.kill(job.lives(0)[0]["keeper"], signal.SIGINT)
    assert job.statuses() == [-signal.SIGINT]
    assert "KeyboardInterrupt" in job.output


def test_a_notice_between_two_children_ends_the_job(make):
    late = (
        "from perturbax.launch._child import Child\n"
        "Child.end_descendants = lambda _: os.kill(os.getpid(), signal.SIGTERM)"
    )
    job = make(1, late).start()
    job.tell(0, "1 / 0")
    assert job.statuses() == [-signal.SIGTERM]
    assert not (job.folder / "life-1-0").exists()


SAVE = """
with px.Manager(folder / "run", full_every=1) as manager:
    manager.save(manager.restore({"x": np.zeros(3)})[1].step + 1, {"x": np.zeros(3)})
"""


def test_a_job_that_fails_before_it_knows_of_its_successor_does_not_take_the_run_back(make):
    job = make(1, "", SAVE).start()
    os.kill(job.lives(0)[0]["child"], signal.SIGKILL)
    child = job.lives(1)[0]["child"]
    exec(SAVE, {"px": px, "np": np, "folder": job.folder})
    os.kill(child, signal.SIGKILL)
    assert job.statuses() == [1]
    assert "SupersededError: Another job has taken over" in job.output
    assert px.history(job.folder / "run")[-1].step == 3


def test_one_ranks_bug_ends_all_ranks(make):
    job = make(3, "", "assert rank != 1, 'wrong shape'", restarts=99).start()
    assert job.statuses() == [1, 1, 1]
    assert job.output.count("Rank 1 failed with AssertionError: wrong shape. That happened") == 3


def test_a_job_that_another_has_superseded_does_not_take_the_run_back(make):
    job = make(2, "", "if rank: raise px.SupersededError('A newer job writes here.')").start()
    assert job.statuses() == [1, 1]
    assert (job.output.count("take the run"), job.output.count("in place.")) == (2, 0)


@pytest.mark.parametrize(
    ("death", "statuses"),
    [("os._exit(5 + restart)", [7, 7]), ("os.kill(os.getpid(), 9)", [128 + 9, -9])],
)
def test_restarts_have_a_limit_and_the_last_status_passes_through(make, death, statuses):
    job = make(2, "", f"rank and {death}", restarts=2).start()
    assert job.statuses() == statuses
    assert job.output.count("in place.") == 2
    assert "The limit of 2 on restarts in place is reached" in job.output


@pytest.mark.parametrize(("present", "words"), [(0, "for rank 1."), (1, "for rank 0 at 127.0.0.1")])
def test_a_rank_that_never_comes_is_named(make, present, words):
    job = make(2, rejoin_timeout="2s").start(present)
    assert job.statuses() == [1]
    assert f"Rank {present} waited 2 s {words}" in job.output


def test_signals_reach_the_child_and_a_notice_ends_restarts(make):
    before = "signal.signal(signal.SIGUSR1, lambda *_: print('user signal', os.getpid()))"
    job = make(2, before, "signal.signal(signal.SIGTERM, lambda *_: os._exit(75))").start()
    old = job.lives(0)
    os.kill(old[1]["keeper"], signal.SIGUSR1)
    until(lambda: f"user signal {old[1]['child']}" in job.output)
    os.kill(old[1]["keeper"], signal.SIGTERM)  # One host is evicted, and the other waits.
    assert job.ranks[1].wait() == 75
    new = job.start(1).lives(1)
    assert new[0]["keeper"] == old[0]["keeper"]
    for life in new:
        os.kill(life["keeper"], signal.SIGTERM)
    assert set(job.statuses()) <= {75, -signal.SIGTERM}
    assert job.output.count("user signal") == 1


def test_a_keeper_dies_of_the_signal_that_it_passed_on(make):
    # Under `nohup` the signal would be ignored.
    job = make(1, before="signal.signal(signal.SIGHUP, signal.SIG_DFL)").start()
    os.kill(job.lives(0)[0]["keeper"], signal.SIGHUP)
    assert job.statuses() == [-signal.SIGHUP]


COMPILE = """
jax.monitoring.register_event_listener(lambda name, **_: note.update({name.split("/")[-1]: 1}))
jax.jit(lambda x: x + 1)(np.ones(3))
note["cache"] = jax.config.jax_compilation_cache_dir
"""


def test_programs_are_reused_from_a_private_folder_that_is_then_deleted(make):
    job = make(1, "", COMPILE).start()
    (first,) = job.lives(0)
    assert stat.S_IMODE(Path(first["cache"]).stat().st_mode) == 0o700
    os.kill(first["child"], signal.SIGKILL)
    (second,) = job.lives(1)
    assert ("cache_hits" in first, "cache_misses" in first) == (False, True)
    assert ("cache_hits" in second, "cache_misses" in second) == (True, False)
    job.tell(1, "")
    assert job.statuses() == [0]
    assert not Path(first["cache"]).exists()


def test_the_users_cache_is_used_and_stays(make, tmp_path):
    (own := tmp_path / "own").mkdir()
    job = make(1, f"jax.config.update('jax_compilation_cache_dir', {str(own)!r})", COMPILE).start()
    job.tell(0, "")
    assert (job.statuses(), job.lives(0)[0]["cache"], own.exists()) == ([0], str(own), True)


@pytest.mark.parametrize("is_shared", [True, False])
def test_all_ranks_use_the_cache_or_none(make, tmp_path, is_shared):
    late = "time.sleep(0.5 * (rank == 0))"  # Rank 1 waits before there is a folder.
    job = make(2, late, "note['cache'] = jax.config.jax_compilation_cache_dir").start(0)
    job.start(1, **{} if is_shared else {"XDG_CACHE_HOME": str(tmp_path / "elsewhere")})
    (cache,) = set(pids(job.lives(0), "cache"))
    assert (cache is not None) == is_shared
    assert ("Set JAX_COMPILATION_CACHE_DIR" in job.output) != is_shared


def test_ranks_that_see_different_entries_use_none(make, tmp_path):
    """Rank 1 has a view of its own, as a client of NFS may."""
    job = make(2, "", "note['cache'] = jax.config.jax_compilation_cache_dir").start(0)
    cache = until(lambda: list(tmp_path.glob("cache/perturbax/*")))[0]
    (tmp_path / "view" / "perturbax" / cache.name).mkdir(0o700, parents=True)
    assert all(pids(job.start(1, XDG_CACHE_HOME=str(tmp_path / "view")).lives(0), "cache"))
    (cache / "entry").touch()
    job.tell(0, "1 / 0")
    assert pids(job.lives(1), "cache") == [None, None]


@pytest.mark.parametrize(
    ("before", "words"),
    [
        ("jax.numpy.zeros(1)", "back end has already started"),
        ("os.register_at_fork(after_in_child=lambda: os._exit(6))", "aborts in a forked child"),
        ("s = wire.listen(*wire.split_address(os.environ['JAX_COORDINATOR_ADDRESS']))", "listen"),
    ],
)
def test_what_cannot_work_is_refused(make, before, words):
    job = make(2, before).start(0)
    assert job.statuses() == [1]
    assert words in job.output.partition("InputError: ")[2]


DRIVER = """
static int is_started;
int cuInit(unsigned flags) { is_started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return is_started ? 0 : 3; }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="The stand-in for CUDA's driver is in C.")
def test_cuda_may_be_loaded_but_not_started(make, tmp_path):
    (tmp_path / "driver.c").write_text(DRIVER)
    command = "cc -shared -fPIC -Wl,-soname,libcuda.so.1 -o driver.so driver.c"
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    load = "import ctypes; cuda = ctypes.CDLL(f'{folder}/driver.so')\n"
    load += "jax.config.update('jax_platforms', 'cuda,cpu')\n"
    assert make(1, load, "os._exit(0)").start().statuses() == [0]
    job = make(1, load + "cuda.cuInit(0)").start()
    assert job.statuses() == [1]
    assert "InputError: A library has already started CUDA" in job.output


def test_threads_that_would_be_lost_are_named(make):
    thread = "import threading; threading.Thread(target=signal.pause, name='loader', daemon=True)"
    job = make(1, thread + ".start()").start()
    job.lives(0)
    assert "These threads will not run in the forked child: loader" in job.output


@pytest.mark.parametrize(
    "options",
    [{"restarts": -1}, {"restarts": True}, {"restarts": "3"}, {"rejoin_timeout": 0}]
    + [{"sizes": sizes} for sizes in (4, (), (4, 0), "4,3", [2.0])],
)
def test_bad_arguments(options):
    with pytest.raises(px.InputError, match=f"`{next(iter(options))}` is"):
        px.initialize(**options)


def test_a_started_back_end_is_left_as_it_was():
    jax.devices()
    with pytest.raises(px.InputError, match="before anything that makes a JAX array"):
        px.initialize(restarts=1)
    assert not jax.distributed.is_initialized()
