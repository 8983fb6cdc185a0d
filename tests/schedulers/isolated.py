"""Run a command where it can start schedulers: `python tests/schedulers/isolated.py COMMAND...`.

It gets a network that has only loopback, an empty /run, and process ids of its own, so that every
daemon ends with it. The exit status is the command's.
"""

import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

VARIABLE = "PERTURBAX_TEST_ISOLATED"
NODES = [f"node{number}" for number in range(1, 5)]
OWN_PROCESSES = ["--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
_SET_ADDRESS = 0x8916  # From Linux's sockios.h.
_INHERITED = ("SLURM", "SBATCH", "SRUN", "SQUEUE", "OMPI", "PMI", "KUBERNETES", "TPU", "JAX_COORD")


def is_inside():
    return VARIABLE in os.environ


def _add_address(address):
    """Slurm resolves no name where 127.0.0.1 is the only address that any interface has."""
    import fcntl

    request = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton(address))
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SET_ADDRESS, request)


def _run_inside(command):
    sys.path.insert(0, str(Path(__file__).parent.parent))
    import servers

    servers._run_inside()  # Checks that there is only loopback, and brings that up.
    _add_address("127.0.0.2")
    socket.sethostname("login")
    for name in [name for name in os.environ if name.startswith(_INHERITED)]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as folder:
        servers._isolate_clients(folder)
        os.environ.update({VARIABLE: "1", "JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"})
        os.environ["XDG_CACHE_HOME"] = folder
        hosts = Path(folder) / "hosts"
        names = enumerate(["localhost login", *NODES], 1)
        hosts.write_text("".join(f"127.0.0.{number} {name}\n" for number, name in names))
        subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
        child = os.spawnvp(os.P_NOWAIT, command[0], command)
        while (ended := os.wait())[0] != child:  # As process 1, this one inherits all orphans.
            pass
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status


def main(arguments):
    if arguments[:1] == ["--inside"]:
        return _run_inside(arguments[1:])
    if not arguments:
        return __doc__
    unshare = ["unshare", *(["--map-root-user"] if os.geteuid() else []), "--net", *OWN_PROCESSES]
    try:
        subprocess.run([*unshare, "true"], check=True)
    except (OSError, subprocess.CalledProcessError):
        return "Cannot make namespaces. This needs Linux, `unshare` from util-linux, and root."
    os.execvp("unshare", [*unshare, sys.executable, __file__, "--inside", *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
