"""Checksums that users have stored must go on decoding, so their layout may never change."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from stripes import assert_same_bits, noise, recover

from perturbax import codes


def make_shards(count):
    """Lengths that fill no word, part or segment. The floats are 0 and 1, so no sum rounds much."""
    floats = np.float32(noise((count, 701), "uint8") % 2)
    floats[1, :3] = np.nan, np.inf, -np.inf
    return [
        noise((count, 1203), jnp.bfloat16),
        noise((count, 2501), "int8"),
        floats,
        np.complex64(floats[:, 3:40] + 2j * floats[:, 40:77]),
    ]


def stacked(make):
    shards = make_shards(5)
    sums = make(5, 2).encode(jax.tree.map(jnp.asarray, shards))
    assert summary(make(5, 2).encode(shards))[0] == summary(sums)[0]
    return sums


def listed(make):
    shards = [[leaf[host] for leaf in make_shards(5)] for host in range(5)]
    return codes.weighted_checksum(5, 2, rotated=True, code=make).encode(shards)


def on_mesh(make):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:7]), ("hosts",))
    state = jax.device_put(make_shards(7), jax.NamedSharding(mesh, jax.P("hosts")))
    state.append(jax.device_put(noise(99, "int8"), jax.NamedSharding(mesh, jax.P())))
    scheme = codes.weighted_checksum(7, 2, rotated=True, code=make)
    return scheme.on_mesh(state, "hosts").encode(state)


def summary(checksums):
    """A digest of all shapes and words, and a sum of the values that depends on their order."""
    digest, total = hashlib.sha256(), 0.0
    for array in map(np.asarray, jax.tree.leaves(checksums)):
        digest.update(f"{array.dtype}{array.shape}".encode())
        if array.dtype == np.uint32:
            digest.update(array.tobytes())
        else:
            total += float(array.ravel() @ np.cos(np.arange(array.size)))
    return digest.hexdigest()[:16], total


@pytest.mark.parametrize(
    ("encode", "make", "digest", "total"),
    [
        (stacked, codes.exact, "e9712bb0a1592eb7", 0.00000),
        (stacked, codes.gaussian, "d5e4c5876ada9f20", -0.53597),
        (listed, codes.exact, "7663abf3a41fae04", 0.00000),
        (listed, codes.gaussian, "017e6d4c1bda24ed", -6.25290),
        (on_mesh, codes.exact, "67ec8a91ccad73d9", 0.00000),
        (on_mesh, codes.gaussian, "7dbc4509f9c4d878", -2.45477),
    ],
)
def test_checksums_are_those_of_the_first_release(encode, make, digest, total):
    assert summary(encode(make)) == (digest, pytest.approx(total, abs=1e-4))


def test_long_narrow_shards_of_odd_length_decode():
    code, shards = codes.exact(5, 2), jax.tree.map(jnp.asarray, make_shards(5)[:2])
    assert_same_bits(recover(code, shards, code.encode(shards), [0, 4]), shards)
