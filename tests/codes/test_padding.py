"""No code has an intermediate that a TPU's tiles would bloat."""

import jax
import numpy as np
import pytest
from padding import bloated

from perturbax import codes

KINDS = pytest.mark.parametrize(
    ("make", "dtype"),
    [
        *((codes.exact, name) for name in ("float32", "bfloat16", "int8")),
        (codes.gaussian, "float32"),
    ],
)


@KINDS
@pytest.mark.parametrize(("sizes", "shape"), [((8, 2), (1024, 1024)), ((3, 1), (1001, 999))])
def test_a_code(make, dtype, sizes, shape):
    code, shard = make(*sizes), jax.ShapeDtypeStruct(shape, dtype)
    shards = shard.update(shape=(code.num_data, *shape))
    checksums = jax.eval_shape(code.encode, shards)
    assert bloated(code.encode, shards) == []
    assert bloated(code.decode, shards, checksums, code.plan([1])) == []
    assert (
        bloated(lambda c, x, y: code.update(c, 1, code.difference(x, y)), checksums, shard, shard)
        == []
    )


@KINDS
@pytest.mark.parametrize("num_checksums", [1, 2])
def test_a_scheme_on_a_mesh(make, dtype, num_checksums):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("hosts",))
    state = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))
        for shape, spec in [((16384, 1024), jax.P("hosts")), ((1001, 999), jax.P())]
    ]
    scheme = codes.weighted_checksum(4, num_checksums, rotated=True, code=make)
    coder = scheme.on_mesh(state, "hosts")
    checksums = jax.eval_shape(coder.encode, state)
    assert bloated(coder.encode, state) == []
    assert bloated(lambda *args: coder.decode(*args, lost=[1]), state, checksums) == []
