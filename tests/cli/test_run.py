"""The supervisor, with ranks that need no JAX."""

import os
import signal
import subprocess
import sys
import time

import pytest
from jobs import PERTURBAX
from typer.testing import CliRunner

from perturbax.cli._app import app

NOTE = """
import os, sys, time
name = os.environ["PERTURBAX_HOST"] + "." + os.environ["PERTURBAX_RESTART"]"""


def run(flags, *command):
    return CliRunner().invoke(app, ["run", *flags.split(), "--", *map(str, command)])


@pytest.mark.parametrize(
    ("mode", "status", "finished"),
    [
        ("rebuild", 0, ["host-0.1", "host-1.1", "host-2.1"]),
        ("shrink", 0, ["host-0.1", "host-2.1"]),
        ("abort", 1, []),
    ],
)
def test_modes(tmp_path, mode, status, finished):
    script = (
        NOTE
        + """
if name == "host-1.0": sys.exit(7)
if name.endswith(".0"): time.sleep(60)
open(os.path.join(sys.argv[1], name), "w").write(sys.argv[2])"""
    )
    result = run(f"-n 3 --mode {mode}", sys.executable, "-c", script, tmp_path, "$HOME; -n 'x'")
    assert (result.exit_code, sorted(os.listdir(tmp_path))) == (status, finished)
    assert "Rank 1 (host-1) exited with status 7." in result.output
    assert all((tmp_path / name).read_text() == "$HOME; -n 'x'" for name in finished)


def test_restarts_have_a_limit():
    result = run("--max-restarts 2", sys.executable, "-c", "exit(1)")
    assert (result.exit_code, result.output.count("exited with status 1")) == (1, 3)
    assert "The limit of 2 is reached" in result.output


def test_a_job_that_has_diverged_is_not_restarted():
    result = run("", sys.executable, "-c", "exit(87)")
    assert (result.exit_code, "Restart" in result.output) == (87, False)


def test_ctrl_c_leaves_no_orphans(tmp_path):
    # Each rank and its child hold the pipe open for as long as they live.
    script = "import os, time; os.fork(); print('up', flush=True); time.sleep(300)"
    command = [*PERTURBAX, "run", "-n", "2", "--", sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as supervisor:
        seen = b""
        while seen.count(b"up") < 4:
            seen += os.read(supervisor.stdout.fileno(), 64)
            assert supervisor.poll() is None
        time.sleep(0.1)
        supervisor.send_signal(signal.SIGINT)
        supervisor.communicate(timeout=60)
    assert supervisor.returncode == 130


@pytest.mark.parametrize(
    ("flags", "program", "message"),
    [
        ("--kill 3", sys.executable, "Write RANKS@STEP"),
        ("-n 2 --kill 2@5", sys.executable, "has 2 ranks"),
        ("--in-place --mode shrink", sys.executable, "Leave --mode out"),
        ("-n 2 --sizes 2,x", sys.executable, "such as 4 or 4,3"),
        ("-n 2 --sizes 3", sys.executable, "-n of at least 3"),
        ("-n 3 --sizes 2 --kill 2@5", sys.executable, "has 2 ranks"),
        ("-n 2", "train.py", "Try `-- python train.py`"),
    ],
)
def test_bad_input(flags, program, message):
    assert message in str(run(flags, program).exception)


def test_a_job_whose_keepers_give_up_ends_with_its_own_status(capfd):
    script = "import perturbax as px, sys; px.initialize(restarts=1); print('life'); sys.exit(7)"
    assert run("", sys.executable, "-c", script).exit_code == 7
    assert capfd.readouterr().out == "life\nlife\n"
