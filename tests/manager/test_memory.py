"""The Manager keeps within the host memory that it may use."""

import contextlib
import secrets
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from states import assert_same_bits

import perturbax as px
from perturbax import memory
from perturbax.manager._budget import Demand, find_shortage
from perturbax.state import _capture

MB = 2**20
# It sets its own limit, to what it uses with its state and so many states more.
SCRIPT = """
import pathlib, sys, warnings
import numpy as np, jax, perturbax as px
group, limit, usage, folder, local, room = sys.argv[1:]
state = {"w": np.random.default_rng(0).random((2**16, 2**10), np.float32)}
jax.numpy.ones(3).block_until_ready()
used = int(pathlib.Path(group, usage).read_text())
stats = dict(map(str.split, pathlib.Path(group, "memory.stat").read_text().splitlines()))
used -= int(stats["active_file"]) + int(stats["inactive_file"])
pathlib.Path(group, limit).write_text(str(used + int(float(room) * 2**28)))
options = {"full_every": 3, "patch_every": 1, "snapshot_every": 1, "local_dir": local}
try:
    with px.Manager(folder, policy=px.checkpoint.delta(2), keep=1, **options) as manager:
        for step in range(1, 7):
            state["w"] += 1
            manager.save(step, state)
        manager.wait()
        print([x for x in ("full", "patch", "snapshot") if manager.metrics[f"{x}/count"]])
except px.StorageError as error:
    print(error)
"""


@pytest.fixture
def cgroup():
    """A new one inside this process's own, and the names of its files."""
    kind, parent = next(memory._cgroups(Path("/proc/self")), ("cgroup", Path("/nowhere")))
    group = parent / f"perturbax-test-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            group.mkdir()
            stack.callback(group.rmdir)
        if not (group / memory._FILES[kind][0]).exists():
            pytest.skip("This process may not make a memory cgroup.")
        yield group, *memory._FILES[kind][:2]


@pytest.mark.parametrize(
    ("room", "printed", "warned"),
    [
        (0.8, "so nothing was saved", ""),
        (1.6, "['full']", "takes no patches or snapshots."),
        pytest.param(3.6, "['full', 'snapshot']", "takes no patches.", marks=pytest.mark.slow),
        pytest.param(5.4, "'patch', 'snapshot']", "while a full", marks=pytest.mark.slow),
    ],
)
def test_under_a_real_limit_it_does_without_or_refuses(tmp_path, cgroup, room, printed, warned):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as local:
        enter = ["sh", "-c", 'echo $$ > "$0"/cgroup.procs && exec "$@"', cgroup[0]]
        command = [*enter, sys.executable, "-c", SCRIPT, *cgroup, tmp_path, local, str(room)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert printed in done.stdout and warned in done.stderr, (done.stdout, done.stderr)
    assert [save.step for save in px.history(tmp_path)][-1:] == [6] * bool(warned)


def test_a_limit_of_version_2_is_found_above_a_container(tmp_path, monkeypatch):
    files = {
        "proc/cgroup": "0::/pods/job/rank\n",
        "proc/mountinfo": f"30 25 0:26 /pods {tmp_path}/top rw shared:4 - cgroup2 cgroup2 rw\n",
        "top/job/rank/memory.max": "max\n",
        "top/job/memory.max": "1000\n",
        "top/job/memory.current": "700\n",
        "top/job/memory.stat": "shmem 500\nactive_file 30\ninactive_file 20\n",
    }
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setattr(memory, "_PROC", tmp_path / "proc")
    assert [size for name, size in memory.free_memory().items() if "cgroup" in name] == [350]


@pytest.mark.parametrize(("hosts", "without"), [("ab", ()), ("aa", ("overlap", "patch"))])
def test_ranks_under_one_limit_add_up(hosts, without):
    demand = Demand({"its memory": 45}, 10, {"overlap": 15, "patch": 20, "snapshot": 0})
    members = types.SimpleNamespace(host_of=hosts.__getitem__)
    assert find_shortage([demand] * 2, members).without == without


def test_a_restore_that_cannot_fit_is_refused(tmp_path, monkeypatch):
    with px.Manager(tmp_path) as manager:
        manager.save(1, state := np.ones(MB, np.float32))
    monkeypatch.setattr("perturbax.recovery._recovery.free_memory", lambda: {"its memory": MB})
    with pytest.raises(px.StorageError, match="needs 4 MB more on host"):
        px.load(tmp_path, state)


def test_an_accelerators_shards_come_through_pinned_memory_from_all_devices(tmp_path, monkeypatch):
    """The CPU's devices stand in for them."""
    sent, copy = [], _capture._copy_to_host
    monkeypatch.setattr(_capture, "_is_cpu", lambda _: False)
    monkeypatch.setattr(_capture, "_copy_to_host", lambda x: sent.append(copy(x)) or sent[-1])
    everywhere = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), jax.P())
    values = [np.full((64, 64), n, np.float32) for n in range(jax.device_count())]
    state = jax.device_put(jax.tree.map(np.copy, values), everywhere)
    with jax.transfer_guard_device_to_host("disallow"), px.Manager(tmp_path) as manager:
        manager.save(1, state)
        jax.jit(lambda x: jax.tree.map(lambda y: y + 1, x), donate_argnums=0)(state)
    assert {x.sharding.memory_kind for x in sent} == {"pinned_host"}
    assert sorted(x.devices().pop().id for x in sent) == list(range(jax.device_count()))
    assert_same_bits(px.load(tmp_path, values)[0], values)


def test_a_slice_of_an_accelerators_shard_is_cut_there_and_padded_here(monkeypatch):
    monkeypatch.setattr(_capture, "_is_cpu", lambda _: False)
    x = jax.numpy.arange(35.0).reshape(7, 5)
    leaves = px.layout.leaves.describe([x])
    layout = _capture.StateLayout.of(jax.tree.structure([x]), leaves, 0, 1)
    box = (4, 8), (0, 5)
    (pieces,) = _capture.Capturer().copy(layout, layout.order([(0, box)]), [x])
    np.testing.assert_array_equal(pieces[box], np.pad(np.asarray(x)[4:], ((0, 1), (0, 0))))
