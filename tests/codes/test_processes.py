"""One process per host, over loopback. Run as a script, this file is one such process."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from perturbax import codes

NUM_PROCESSES = 3


def lose_host_1_and_recover(rank, scheme):
    devices, count = jax.devices(), scheme.num_hosts
    sharding = NamedSharding(Mesh(np.array(devices[:count]), ("hosts",)), P("hosts"))
    values = np.random.default_rng(0).random((count, 1001), np.float32)

    def make_state(values, step):
        array = jax.make_array_from_callback(values.shape, sharding, values.__getitem__, np.float32)
        return {"w": array, "step": step}

    state = make_state(values, 2**40)
    coder = scheme.on_mesh(state, "hosts", holders=devices[count:], chunk_bytes=2000)
    checksums = jax.block_until_ready(coder.encode(state))
    rebuilt = coder.decode(make_state(values * np.nan, 0) if rank == 1 else state, checksums, [1])
    assert rebuilt["step"] == 2**40
    shards = [np.asarray(shard.data)[0] for shard in rebuilt["w"].addressable_shards]
    np.testing.assert_array_equal(np.reshape(shards, (-1, 1001)), values[rank : rank + 1])


@pytest.fixture
def address():
    """A port that stays bound, so that no other test is given it before the coordinator listens."""
    with socket.socket() as holder:
        for option in socket.SO_REUSEADDR, socket.SO_REUSEPORT:
            holder.setsockopt(socket.SOL_SOCKET, option, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def test_rotated_and_dedicated_checksums_across_processes(address):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    workers = [
        subprocess.Popen([sys.executable, __file__, address, str(rank)], env=environment)
        for rank in range(NUM_PROCESSES)
    ]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0] * NUM_PROCESSES
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


if __name__ == "__main__":
    server, rank = sys.argv[1], int(sys.argv[2])
    jax.config.update("jax_traceback_in_locations_limit", 0)  # So that all compile the same.
    jax.distributed.initialize(server, NUM_PROCESSES, rank, coordinator_bind_address=server)
    lose_host_1_and_recover(rank, codes.checksum(3, rotated=True))
    lose_host_1_and_recover(rank, codes.checksum(2))
