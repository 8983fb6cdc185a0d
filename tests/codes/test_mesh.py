import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from stripes import assert_same_bits, awkward_shards, exact_kinds, is_key, noise, patterns

from perturbax import InputError, codes


def line(count):
    return Mesh(np.array(jax.devices()[:count]), ("hosts",))


def place(tree, mesh, *spec, **options):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec), **options))


def wipe(tree, devices):
    """Put garbage on the given devices, in their copies of replicated leaves too."""

    def wipe_leaf(leaf):
        if is_key(leaf):
            return jax.random.wrap_key_data(wipe_leaf(jax.random.key_data(leaf)), dtype=leaf.dtype)
        if not isinstance(leaf, jax.Array) or leaf.weak_type:
            return leaf
        fill = np.nan if jnp.issubdtype(leaf.dtype, jnp.inexact) else 7
        shards = [
            jax.device_put(np.full_like(shard.data, fill), shard.data.sharding)
            if shard.device in devices
            else shard.data
            for shard in leaf.addressable_shards
        ]
        return jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, shards)

    return jax.tree.map(wipe_leaf, tree)


def on_line(scheme, state, **options):
    holders = jax.devices()[scheme.num_hosts : scheme.num_hosts + scheme.num_holders]
    return scheme.on_mesh(state, "hosts", holders=holders, **options)


def recover(coder, state, checksums, lost):
    return coder.decode(*wipe((state, checksums), [jax.devices()[host] for host in lost]), lost)


@pytest.mark.parametrize(
    "scheme",
    [
        codes.mirroring(4),
        codes.ring(5),
        codes.pairs(4),
        codes.checksum(4, rotated=True),
        codes.grouped_checksum(5, 3),
        codes.weighted_checksum(6, 2),
        codes.grouped_weighted_checksum(8, 4, 2, rotated=True),
        codes.grouped_weighted_checksum(7, 4, 2, rotated=True),
    ],
    ids=str,
)
def test_every_survivable_loss_of_up_to_three(scheme):
    mesh = line(scheme.num_hosts)
    state = place(noise((scheme.num_hosts, 101), "float32"), mesh, "hosts"), place(noise(9), mesh)
    coder = on_line(scheme, state, chunk_bytes=400)
    checksums = coder.encode(state)
    for lost in filter(scheme.survives, patterns(scheme.num_hosts + scheme.num_holders, 3)):
        assert_same_bits(recover(coder, state, checksums, lost), state)


def test_holders_keep_the_checksums_of_the_plain_code():
    words, scheme = noise((6, 96)), codes.weighted_checksum(6, 2)
    state = place(words, line(6), "hosts")
    with jax.set_mesh(line(6)):
        coder = on_line(scheme, state, chunk_bytes=100)
        checksums = coder.encode(state)
        assert_same_bits(coder.decode(state, checksums, [0, 1]), state)
    assert checksums["uint32"].devices() == set(jax.devices()[6:])
    np.testing.assert_array_equal(
        np.squeeze(np.asarray(checksums["uint32"])), scheme.code.encode(words)
    )


@pytest.mark.parametrize(
    ("axis_type", "inside", "make"),
    [(AxisType.Auto, False, codes.exact), (AxisType.Explicit, True, codes.gaussian)],
)
def test_a_real_state_on_hosts_of_two_devices(axis_type, inside, make):
    mesh = jax.make_mesh((2, 4), ("model", "hosts"), (axis_type,) * 2)
    kinds = awkward_shards(4) | exact_kinds(4)
    on_host = kinds.pop("numpy"), 2**40, 0.1, np.float64(0.3), jnp.arange(3), jnp.asarray(2.0)
    state = {
        "by host": place(kinds, mesh, "hosts"),
        "layers": place(noise((3, 8, 6)), mesh, None, "hosts", "model"),
        "by device": place(noise(8, "int8"), mesh, ("hosts", "model")),
        "replicated": place((jnp.int32(3), jax.random.key(5), jnp.asarray(1.5)), mesh),
        "pinned": place(noise((4, 3)), mesh, "hosts", memory_kind="pinned_host"),
        "on host": on_host,
    }
    coder = codes.weighted_checksum(4, 2, rotated=True, code=make).on_mesh(state, "hosts")
    damaged = wipe(state | {"on host": None}, set(mesh.devices[:, [0, 2]].flat))
    with jax.set_mesh(mesh) if inside else contextlib.nullcontext():
        checksums = coder.encode(state)
    checksums = wipe(checksums, set(mesh.devices[:, [0, 2]].flat))
    with jax.set_mesh(mesh) if inside else contextlib.nullcontext():
        rebuilt = coder.decode(damaged | {"on host": on_host}, checksums, [0, 2])
    assert_same_bits(rebuilt, state)
    for new, old in zip(jax.tree.leaves(rebuilt), jax.tree.leaves(state), strict=True):
        assert getattr(new, "sharding", None) == getattr(old, "sharding", None)
    assert {int(shard.data) for shard in rebuilt["replicated"][0].addressable_shards} == {3}


@pytest.mark.parametrize("rotated", [False, True])
def test_gaussian_rebuilds_each_leaf_at_its_own_scale(rotated):
    scheme = codes.weighted_checksum(6, 2, rotated=rotated, code=codes.gaussian)
    values = np.random.default_rng(0).random((6, 50), np.float32)
    masked = np.where(values < 0.2, -np.inf, values)
    state = place([1e9 * values, 1e-9 * values, masked], line(6), "hosts")
    coder = on_line(scheme, state, chunk_bytes=400)
    rebuilt = recover(coder, state, coder.encode(state), [1, 4])
    for new, old, scale in zip(rebuilt, state, (1e9, 1e-9, 1), strict=True):
        np.testing.assert_allclose(new, old, rtol=0, atol=1e-4 * scale)
        assert_same_bits(np.asarray(new)[[0, 2, 3, 5]], np.asarray(old)[[0, 2, 3, 5]])


def test_hosts_along_two_axes_under_jit():
    mesh = jax.make_mesh((2, 4), ("a", "b"))
    state = place(noise((4, 6)), mesh, "b", "a"), place(noise((4, 6)), mesh, "b"), 3
    coder = codes.weighted_checksum(8, 2, rotated=True).on_mesh(state, ("b", "a"))
    checksums = jax.jit(coder.encode)(state)
    damaged = wipe((state, checksums), [mesh.devices[1, 0], mesh.devices[0, 3]])
    rebuilt = jax.jit(coder.decode, static_argnums=2)(*damaged, (1, 6))
    assert_same_bits(rebuilt[:2], state[:2])
    assert rebuilt[2] == 3


def test_patterns_of_one_size_share_a_compilation(caplog):
    state = place(noise((6, 10)), line(6), "hosts")
    coder = on_line(codes.weighted_checksum(6, 2), state)
    checksums = coder.encode(state)
    with jax.log_compiles():
        coder.decode(state, checksums, [0, 1])
        assert "Compiling" in caplog.text
        caplog.clear()
        for lost in ([2, 5], [3, 7]):
            coder.decode(state, checksums, lost)
    assert "Compiling" not in caplog.text


def test_no_device_holds_a_stripe_and_replicas_count_once():
    shard, scheme = 2**24, codes.weighted_checksum(8, 2, rotated=True)
    mesh = line(8)
    state = [
        jax.ShapeDtypeStruct(
            (8, shard // 4), jnp.float32, sharding=NamedSharding(mesh, P("hosts"))
        ),
        jax.ShapeDtypeStruct((2**14,), jnp.float32, sharding=NamedSharding(mesh, P())),
    ]
    coder = scheme.on_mesh(state, "hosts", chunk_bytes=2**18)
    encode = jax.jit(coder.encode).lower(state).compile()
    checksums = encode.out_info
    decode = jax.jit(coder.decode, static_argnums=2).lower(state, checksums, (0, 1)).compile()
    assert encode.memory_analysis().temp_size_in_bytes < 2.1 * shard
    assert decode.memory_analysis().temp_size_in_bytes < 2.1 * shard
    assert "reduce-scatter" in encode.as_text() and "all-gather" not in encode.as_text()
    once = scheme.memory_overhead * (8 * shard + 2**16)
    assert 4 * checksums["uint32"].size == pytest.approx(once, abs=1000)


def test_bad_input_is_explained():
    state, devices = {"w": place(noise((4, 6)), line(4), "hosts")}, jax.devices()
    rotated, dedicated = codes.checksum(4, rotated=True), codes.checksum(4)
    coder = rotated.on_mesh(state, "hosts")
    for call, message in [
        (lambda: rotated.on_mesh({"w": jnp.ones(4)}, "hosts"), "No leaf .* is on a mesh"),
        (lambda: rotated.on_mesh([state, place(1, line(2))], "hosts"), r"state\[1\] is not on"),
        (lambda: rotated.on_mesh(state, "data"), r"some of the axes \('hosts',\)"),
        (lambda: codes.ring(3).on_mesh(state, "hosts"), "for 3 hosts, but the mesh has 4"),
        (lambda: rotated.on_mesh(state, "hosts", chunk_bytes=0), "`chunk_bytes` is 0"),
        (lambda: dedicated.on_mesh(state, "hosts"), "must list 1 different devices"),
        (lambda: dedicated.on_mesh(state, "hosts", holders=devices[:1]), "outside the state's"),
        (lambda: jax.jit(lambda s: rotated.on_mesh(s, "hosts"))(state), "outside `jit`"),
        (lambda: jax.jit(on_line(dedicated, state).encode)(state), "cannot run under `jit`"),
        (lambda: coder.encode([state]), "but the template a"),
        (lambda: coder.encode({"w": noise((4, 7))}), r"state\['w'\] has shape \(4, 7\)"),
        (lambda: coder.decode(state, {}, [0]), "Pass what `encode` returned"),
        (lambda: coder.decode(state, {}, [0, 1]), "can rebuild at most 1"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
