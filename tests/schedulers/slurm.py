"""A real Slurm on one machine. Each node has its own name, address, processes and /dev/shm."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import psutil
from schedulers.isolated import NODES, OWN_PROCESSES, is_inside
from schedulers.programs import ROOT, search_path, until

_PROGRAMS = "munged", "slurmctld", "slurmd", "sbatch"
# The daemons of conda-forge's Slurm 22.05.9 cannot load their own plug-ins.
_INSTALL = "On Debian: apt-get install slurmctld slurmd slurm-client munge"
_CONFIGURATION = """\
ClusterName=perturbax
SlurmctldHost=login
SlurmUser=root
AuthType=auth/munge
# A requeued job waits until its credential has expired.
AuthInfo=socket={folder}/munge.socket,cred_expire=15
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir=/run/slurmd
SlurmdPidFile=/run/slurmd.pid
SlurmdParameters=config_overrides
SlurmdTimeout=30
MessageTimeout=30
KillWait=120
ReturnToService=2
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName={nodes} Port=[{ports}] CPUs=8 RealMemory=1000 Gres=gpu:8
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1
PartitionName=gentle Nodes=ALL PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
# The shell stays as the node's process 1, so that the node dies with it.
_BOOT = """
echo "$1" > /proc/sys/kernel/hostname
mount -t tmpfs tmpfs /dev/shm && mount -t tmpfs tmpfs /run && mkdir /run/slurmd || exit
slurmd -D -b &
wait
"""


class Slurm:
    def __init__(self, folder):
        assert is_inside(), "Run this with `make cluster`."
        self.folder, self._daemons, path = folder, {}, search_path()
        missing = [name for name in _PROGRAMS if not shutil.which(name, path=path)]
        assert not missing, f"There is no {missing[0]}. {_INSTALL}"
        self.environ = os.environ | {"PATH": path, "SLURM_CONF": str(folder / "slurm.conf")}

    def __enter__(self):
        folder = self.folder
        text = _CONFIGURATION.format(
            folder=folder, nodes=",".join(NODES), ports=f"7001-{7000 + len(NODES)}"
        )
        (folder / "slurm.conf").write_text(text)
        for number in range(8):  # Slurm hands out any file as a GPU.
            (folder / f"gpu{number}").symlink_to(os.devnull)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7]\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{x}-file={folder}/munge.{x}" for x in ("key", "pid", "seed")]
        self._start("munge", "munged", "-F", "--force", f"--socket={folder}/munge.socket", *files)
        until((folder / "munge.socket").exists, "munged to start")
        self._start("slurmctld", "slurmctld", "-D")
        self.repair()
        return self

    def __exit__(self, *_):
        for name in list(self._daemons):
            self.switch_off(name)

    def run(self, *command, check=True, **variables):
        done = subprocess.run(
            list(map(str, command)),
            env=self.environ | variables,
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout.strip()

    def switch_off(self, name):
        """End a daemon. Of a node, every process and all that was in memory is gone at once."""
        daemon = self._daemons.pop(name)
        daemon.kill()
        daemon.wait()

    def switch_on(self, node):
        self._start(node, "unshare", *OWN_PROCESSES, "sh", "-c", _BOOT, "sh", node)

    def repair(self):
        """Return once there are no jobs and all nodes are idle."""
        for node in set(NODES) - set(self._daemons):
            self.switch_on(node)

        def is_idle():
            for name, daemon in self._daemons.items():
                assert daemon.poll() is None, (self.folder / f"{name}.log").read_text()
            states = self.run("sinfo", "-hN", "--partition=normal", "--format=%t", check=False)
            return states.split() == ["idle"] * len(NODES)

        until(is_idle, f"all nodes to be idle; see the logs in {self.folder}")

    def processes(self, node):
        """Those on a node, by the id that they have there."""
        found = {}
        for process in psutil.Process(self._daemons[node].pid).children(recursive=True):
            with contextlib.suppress(OSError):
                lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                found[next(int(x.split()[-1]) for x in lines if x.startswith("NSpid"))] = process
        return found

    def path_on(self, node, path):
        """A path as a node sees it."""
        return Path(f"/proc/{self.processes(node)[1].pid}/root{path}")

    def _start(self, name, *command):
        with open(self.folder / f"{name}.log", "a") as log:
            self._daemons[name] = subprocess.Popen(
                command, env=self.environ, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
