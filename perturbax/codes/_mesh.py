"""A scheme applied to a sharded state, by collectives.

Encoding packs each device's shards into buffers (`_mesh_layout`) and sums them between hosts
(`_collectives`). Decoding packs, sums along another route, and unpacks. Dedicated holders are not
in the state's mesh, so for the sums the buffers are regrouped on a wider mesh that includes them.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from perturbax.codes import _collectives
from perturbax.codes._forms import describe, is_traced
from perturbax.codes._mesh_layout import Buffers, MeshLayout
from perturbax.codes._trees import require_digits
from perturbax.codes.stripes import Stripes
from perturbax.errors import InputError

PyTree = Any


class MeshCoder:
    """Encodes and decodes states sharded like one template. `Scheme.on_mesh` builds it.

    Each device works with the devices that have the same place in the other hosts. It holds its own
    shard, its own checksums and one chunk of sums at a time, never a whole stripe. In a job of
    several processes, all must make the same calls in the same order.

    Its constructor is private.
    """

    def __init__(
        self,
        stripes: Stripes,
        survivable: Callable[[Iterable[int]], frozenset[int]],
        template: PyTree,
        axis: str | tuple[str, ...],
        holders: Any,
        chunk_bytes: int,
    ) -> None:
        self._stripes, self._survivable, self._chunk_bytes = stripes, survivable, chunk_bytes
        self._layout = layout = MeshLayout(stripes, template)
        self._axis = (axis,) if isinstance(axis, str) else tuple(axis)
        # The axes that run over the devices within one host.
        inner = tuple(name for name in layout.mesh.axis_names if name not in self._axis)
        hosts = _host_devices(layout.mesh, self._axis, inner, stripes.num_hosts)
        spare = _holder_devices(hosts, holders, stripes.num_holders)
        # Checksums are `[hosts, devices of a host, slots, n]`: each device has one `[slots, n]`.
        self._compute = self._everyone = NamedSharding(layout.mesh, P(self._axis, inner or None))
        if stripes.num_holders:
            self._holders, self._everyone = _by_host(spare), _by_host(np.vstack([hosts, spare]))
        self._wide_axis = ("hosts",) if stripes.num_holders else self._axis
        own, specs = _flat(self._compute).spec, layout.specs
        self._pack = _per_device(layout.pack, layout.mesh, (specs,), own)
        self._unpack = _per_device(self._unpack_shard, layout.mesh, (own, specs, P()), specs)
        mesh, data, sums = self._everyone.mesh, _flat(self._everyone).spec, self._everyone.spec
        self._sum = _per_device(self._sum_shard, mesh, (data,), sums)
        self._solve = _per_device(self._solve_shard, mesh, (data, sums, P(), P()), data)

    def encode(self, state: PyTree) -> Buffers:
        """Compute the checksums, as arrays whose first axis is sharded over their hosts.

        With rotated checksums this works under `jit`. Dedicated holders are outside the state's
        mesh, so no one program can hold both.

        Args:
            state: A state that is sharded like the template.
        """
        data = self._pack(self._enter(state))
        if not self._stripes.num_holders:
            return self._sum(data)
        return _move(self._sum(_move(data, self._everyone)), self._holders)

    def decode(self, state: PyTree, checksums: Buffers, lost: Iterable[int]) -> PyTree:
        """Return `state` with the lost hosts' shards rebuilt. Those hosts may hold anything.

        Loss patterns of one size share a compilation. Encode again afterwards: the checksums that
        were lost are not rebuilt.

        Args:
            state: A state that is sharded like the template.
            checksums: What `encode` returned.
            lost: The indices of the lost hosts. Dedicated holders follow the compute hosts.
        """
        lost, stripes = self._survivable(lost), self._stripes
        arrays = self._enter(state)
        for _, plan in stripes.damaged(lost):
            for i, array in enumerate(arrays):
                if not self._layout.replicas(i):
                    require_digits(self._layout.names[i], array.dtype, plan)
        data = self._pack(arrays)
        self._require_fit(data, checksums)
        if not data or all(host >= stripes.num_hosts for host in lost):
            return state
        gone = np.isin(np.arange(stripes.num_hosts + stripes.num_holders), list(lost))
        routes = {} if self._copies else self._routes(data, _collectives.decoding_route, lost)
        if stripes.num_holders:
            data, checksums = _move((data, checksums), self._everyone)
        data = self._solve(data, checksums, routes, gone)
        data = _move(data, self._compute) if stripes.num_holders else data
        return self._layout.leave(self._unpack(data, arrays, gone), state)

    @property
    def _copies(self) -> bool:
        """Whether each checksum is a plain copy, which can be sent without any sum."""
        code = self._stripes.code
        return code.exact and code.num_data == code.num_checksums == 1

    def _enter(self, state: PyTree) -> list[jax.Array]:
        if self._stripes.num_holders and is_traced(state):
            raise InputError(
                "Dedicated holders are outside the state's mesh, so this cannot run under `jit`. "
                "Call it outside, or use `rotated=True`."
            )
        return self._layout.enter(state)

    def _require_fit(self, data: Buffers, checksums: Any) -> None:
        stripes, devices = self._stripes, self._layout.mesh.size
        lead = stripes.num_holders or stripes.num_hosts, devices // stripes.num_hosts
        sizes = {key: x.size // devices // stripes.num_segments for key, x in data.items()}
        needed = {key: f"{key}{[*lead, stripes.num_slots, n]}" for key, n in sizes.items()}
        found = jax.tree.map(describe, checksums)
        if found != needed:
            raise InputError(
                f"The checksums of this state are {needed}, not {found}. "
                "Pass what `encode` returned for it."
            )

    def _routes(self, keys: Iterable[str], make: Callable[..., Any], *rest: Any) -> dict[str, Any]:
        code = self._stripes.code._matrices
        matrices = {key: code.binary if key == "uint32" else code.weights for key in keys}
        return {key: make(self._stripes, matrix, *rest) for key, matrix in matrices.items()}

    def _unpack_shard(self, data: Buffers, shards: list[jax.Array], gone: jax.Array) -> list[Any]:
        return self._layout.unpack(data, shards, gone[lax.axis_index(self._axis)])

    def _sum_shard(self, data: Buffers) -> Buffers:
        if self._copies:
            sums = _collectives.copy(self._stripes, data, self._wide_axis, decoding=False)
        else:
            routes = self._routes(data, _collectives.encoding_route)
            sums = {key: self._exchange(routes[key], data[key]) for key in data}
        return {key: x.reshape(1, 1, self._stripes.num_slots, -1) for key, x in sums.items()}

    def _solve_shard(self, data: Buffers, sums: Buffers, routes: Any, gone: Any) -> Buffers:
        if not self._copies:
            return {key: self._exchange(routes[key], data[key], sums[key]) for key in data}
        copy = _collectives.copy(self._stripes, sums["uint32"], self._wide_axis, decoding=True)
        lost = gone[lax.axis_index(self._wide_axis)]
        return {"uint32": jnp.where(lost, copy.ravel(), data["uint32"])}

    def _exchange(self, route: Any, *own: jax.Array) -> jax.Array:
        return _collectives.exchange(self._stripes, route, self._wide_axis, self._chunk_bytes, *own)


def _per_device(function: Callable[..., Any], mesh: Any, in_specs: Any, out_specs: Any) -> Any:
    """`function` on each device of `mesh`, compiled, whichever mesh the caller has set."""
    mapped = jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    )

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        foreign = jax.sharding.get_abstract_mesh() not in (mesh.abstract_mesh, _NO_MESH)
        with jax.set_mesh(mesh) if foreign and not is_traced(args) else contextlib.nullcontext():
            return mapped(*args)

    return call


_NO_MESH = jax.sharding.AbstractMesh((), ())


def _host_devices(mesh: Mesh, axis: tuple[str, ...], inner: tuple[str, ...], count: int) -> Any:
    """The mesh's devices with a row per host."""
    if len(axis) + len(inner) != len(mesh.axis_names):
        raise InputError(f"axis is {axis}, but must name some of the axes {mesh.axis_names}, once.")
    if (found := math.prod(mesh.shape[name] for name in axis)) != count:
        raise InputError(f"The scheme is for {count} hosts, but the mesh has {found} along {axis}.")
    order = [mesh.axis_names.index(name) for name in axis + inner]
    return mesh.devices.transpose(order).reshape(count, -1)


def _holder_devices(hosts: np.ndarray, holders: Any, count: int) -> np.ndarray:
    """The holders' devices with a row per holder."""
    given = np.ravel([] if holders is None else holders)
    needed = count * hosts.shape[1]
    if len(given) != needed or len(set(given) - set(hosts.flat)) != needed:
        raise InputError(
            f"The scheme has {count} dedicated holders, so `holders` must list {needed} different "
            f"devices outside the state's mesh, not {list(given)}. With `rotated=True` the "
            "compute hosts keep the checksums."
        )
    return given.reshape(count, hosts.shape[1])


def _by_host(devices: np.ndarray) -> NamedSharding:
    return NamedSharding(Mesh(devices, ("hosts", "devices")), P("hosts", "devices"))


def _flat(sharding: NamedSharding) -> NamedSharding:
    """The sharding of a vector that has a stretch for each device, host by host."""
    return sharding.update(spec=P(tuple(jax.tree.leaves(tuple(sharding.spec)))))


def _move(buffers: Any, sharding: NamedSharding) -> Any:
    """The same buffers as arrays on other hosts, with zeros where there is none. No copy."""

    def move(array: jax.Array) -> jax.Array:
        own = {shard.device: shard.data for shard in array.addressable_shards}
        zeros = np.zeros(array.sharding.shard_shape(array.shape), array.dtype)
        devices = sharding.addressable_devices
        shards = [own[d] if d in own else jax.device_put(zeros, d) for d in devices]
        shape = len(array) * sharding.num_devices // array.sharding.num_devices, *array.shape[1:]
        where = sharding if array.ndim > 1 else _flat(sharding)
        return jax.make_array_from_single_device_arrays(shape, where, shards, dtype=array.dtype)

    return jax.tree.map(move, buffers)
