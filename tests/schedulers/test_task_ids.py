"""On TPU, rank 0 need not be task 0, which runs JAX's coordination service."""

import os
import socket
import subprocess
import sys

import pytest

# The last task is rank 0. A server that only its own host reaches must not mislead it.
TASK = """
import socket, sys
import jax
from perturbax.cluster import JaxCoordinator, Peers, join

address, task, has_server = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "True"
jax.distributed.initialize(
    address, 2, task, cluster_detection_method="deactivate", coordinator_bind_address=address
)
if has_server:
    server = socket.create_server(("127.0.0.9", 0))
    both_ends = socket.create_connection(server.getsockname()), server.accept()

class Reversed(JaxCoordinator):
    rank, size = 1 - task, 2

members = join(Peers(Reversed(), "test", 300), f"host-{task}", "", linked=True)
tasks = members.peers.agree("meet", lambda: task, list, (int, list[int]))
print(members.coordinator, tasks)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It needs a second address on loopback.")
@pytest.mark.parametrize("knows_port", [False, True])
def test_ranks_meet_when_another_than_rank_0_runs_the_service(knows_port):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environ = os.environ | ({"JAX_COORDINATOR_ADDRESS": address} if knows_port else {})
    commands = [[sys.executable, "-c", TASK, address, task, str(knows_port)] for task in "01"]
    tasks = [subprocess.Popen(x, env=environ, stdout=subprocess.PIPE, text=True) for x in commands]
    try:
        said = [task.communicate(timeout=600)[0] for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    assert [text.splitlines()[-1] for text in said] == ["127.0.0.1 [1, 0]"] * 2
