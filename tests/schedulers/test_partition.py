"""A real partition: five hosts in network namespaces, on two switches with one cable between."""

import subprocess

import keepers
import pytest
from keepers import is_gone, until

ENTER = """
import ctypes
with open(f"/run/netns/host{rank}") as namespace:
    assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
"""
RANK = "note['rank'] = jax.process_index()"


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@pytest.fixture
def job(tmp_path):
    """Hosts 0 and 1 are on the left switch. Nothing leads out of these namespaces."""
    ip("netns add switches")
    ip("-n switches link add cable-left type veth peer name cable-right")
    for side in "left", "right":
        ip(f"-n switches link add {side} up type bridge")
        ip(f"-n switches link set cable-{side} master {side} up")
    for n in range(5):
        ip(f"netns add host{n}")
        ip(f"-n switches link add port{n} type veth peer name eth0 netns host{n}")
        ip(f"-n switches link set port{n} master {'left' if n < 2 else 'right'} up")
        ip(f"-n host{n} address add 192.0.2.{n + 1}/24 dev eth0")
        ip(f"-n host{n} link set eth0 up")
        ip(f"-n host{n} link set lo up")
    job = keepers.Job(tmp_path, 5, ENTER, RANK, restarts=9, sizes=(2,))
    yield job
    job.end()
    ip("-all netns delete")


def test_only_the_majority_goes_on_though_the_minority_has_all_the_ranks(job):
    variables = {"JAX_COORDINATOR_ADDRESS": "192.0.2.1:61440", "PERTURBAX_JOB_ID": "a test"}
    for number in range(5):
        job.start(number, PERTURBAX_HOST=f"host{number}", **variables)
    first = job.seats(0, 2)
    ip("-n switches link set cable-left down")
    second = job.seats(1, 2)
    assert [life["number"] for life in first + second] == [0, 1, 2, 3]
    assert all(is_gone(life["child"]) for life in first)
    until(lambda: "still waiting for a majority of the last members" in job.output)

    ip("-n switches link set cable-left up")
    job.tell(1, "time.sleep(15)")  # In which the minority comes back, as spares.
    assert job.statuses() == [0] * 5
    assert len(list(job.folder.glob("life-*"))) == 4
