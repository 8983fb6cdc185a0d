"""A sharded state as a few buffers per device, and back.

Collectives are cheaper on a few large arrays than on many leaves. So each device joins its shards
of all the leaves into one buffer of words, and one of values for each floating-point type.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from perturbax.codes import _forms
from perturbax.codes._packing import pack, share_counts, take_share, unpack
from perturbax.codes._symbols import Symbols, lift, lower, value_dtype
from perturbax.codes.stripes import Stripes
from perturbax.errors import InputError
from perturbax.layout import to_words

Buffers = dict[str, jax.Array]  # By dtype: "uint32", and those of the weighted leaves.


class MeshLayout:
    """How the leaves of a template lie on its mesh.

    Leaves that are not on the mesh (numbers, NumPy arrays, arrays on one device) count as
    replicated, and travel as words so that 64-bit values keep their bits.
    """

    def __init__(self, stripes: Stripes, template: Any) -> None:
        pairs, self.structure = jax.tree.flatten_with_path(template)
        self.stripes = stripes
        self.names = [f"state{jax.tree_util.keystr(path)}" for path, _ in pairs]
        self.shapes = [np.shape(leaf) for _, leaf in pairs]
        if _forms.is_traced(template):
            raise InputError("Call `on_mesh` outside `jit`, where the shardings can be read.")
        shardings = [getattr(leaf, "sharding", None) for _, leaf in pairs]
        meshes = [s.mesh for s in shardings if isinstance(s, NamedSharding)]
        if not meshes or not isinstance(meshes[0], Mesh):
            raise InputError("No leaf of the template is on a mesh. Give it `NamedSharding`s.")
        self.mesh: Mesh = meshes[0]
        self.on_mesh = [getattr(sharding, "mesh", None) == self.mesh for sharding in shardings]
        self.specs = []
        for name, sharding, on_mesh in zip(self.names, shardings, self.on_mesh, strict=True):
            if not on_mesh and sharding is not None and sharding.num_devices > 1:
                raise InputError(f"{name} is not on the mesh of the other leaves. Move it there.")
            self.specs.append(sharding.spec if on_mesh and sharding else PartitionSpec())

    def enter(self, state: Any) -> list[jax.Array]:
        """The leaves of `state` as arrays on the mesh."""
        leaves, structure = jax.tree.flatten(state)
        if structure != self.structure:
            raise InputError(f"The state is a {structure}, but the template a {self.structure}.")
        arrays = []
        for i, (name, leaf) in enumerate(zip(self.names, leaves, strict=True)):
            if (shape := _forms.as_array(name, leaf).shape) != self.shapes[i]:
                raise InputError(f"{name} has shape {shape}, but {self.shapes[i]} in the template.")
            sharding = NamedSharding(self.mesh, self.specs[i])
            if self._travels_as_words(i, leaf):
                # Not `device_put`, which requires all processes to agree: a new one cannot.
                words = to_words(_forms.to_host(leaf))
                leaf = jax.make_array_from_callback(
                    words.shape, sharding, words.__getitem__, words.dtype
                )
            arrays.append(_forms.to_device_memory(leaf))
        return arrays

    def leave(self, arrays: Sequence[jax.Array], state: Any) -> Any:
        """Undo `enter`: each leaf is of the kind, and in the place, of its like in `state`."""
        leaves = []
        for i, (new, old) in enumerate(zip(arrays, jax.tree.leaves(state), strict=True)):
            if self._travels_as_words(i, old):
                # A constant of a trace is the same on every host, and a holder has no state.
                if _forms.is_traced(new) or not new.addressable_shards:
                    leaves.append(old)
                    continue
                form = _forms.form_of(self.names[i], old)
                new = _forms.from_host(np.asarray(new), form)
            leaves.append(_forms.place_like(new, old))
        return self.structure.unflatten(leaves)

    def weighted(self, arrays: Sequence[Any]) -> list[int]:
        """The positions of the leaves that go through floating-point weights."""
        exact = self.stripes.code.exact
        dtypes = [value_dtype(array.dtype, exact) for array in arrays]
        return [i for i, dtype in enumerate(dtypes) if dtype is not None and not self._replicas(i)]

    def pack(self, shards: Sequence[jax.Array]) -> Buffers:
        """Under `shard_map`: this device's buffers, each `[num_segments, n]`."""
        by_dtype = collections.defaultdict(list)
        for array in self._segments(shards):
            if array.size:
                by_dtype[str(array.dtype)].append(array)
        return {dtype: jnp.hstack(arrays) for dtype, arrays in by_dtype.items()}

    def unpack(self, buffers: Buffers, shards: Sequence[jax.Array], lost: jax.Array) -> list[Any]:
        """Under `shard_map`: undo `pack`, keeping the weighted leaves of a host that survived."""
        arrays, starts = [], dict.fromkeys(buffers, 0)
        for like in jax.eval_shape(self._segments, shards):
            if not like.size:
                arrays.append(jnp.zeros(like.shape, like.dtype))
                continue
            start = starts[dtype := str(like.dtype)]
            arrays.append(buffers[dtype][:, start : start + like.shape[1]])
            starts[dtype] += like.shape[1]
        exact = self.stripes.code.exact
        counts = [
            share_counts(shard.shape, shard.dtype, exact, self._replicas(i))
            for i, shard in enumerate(shards)
        ]
        leaves = []
        for i, (shard, symbols) in enumerate(zip(shards, unpack(arrays, counts), strict=True)):
            if self._replicas(i) and shard.size:
                axes = self._replica_axes(i)
                symbols = Symbols(lax.all_gather(symbols.words, axes, axis=1, tiled=True))
            new = lower(symbols, shard.shape, shard.dtype)[0] if shard.size else shard
            new = new if symbols.values is None else jnp.where(lost, new, shard)
            leaves.append(_forms.keep_weak_type(new, shard))
        return leaves

    def _segments(self, shards: Sequence[jax.Array]) -> list[jax.Array]:
        symbols = []
        for i, shard in enumerate(shards):
            if replicas := self._replicas(i):
                index = lax.axis_index(self._replica_axes(i))
                symbols.append(Symbols(take_share(to_words(shard)[None], index, replicas)))
            else:
                symbols.append(lift(shard[None], self.stripes.code.exact))
        return pack(self.stripes, symbols)

    def _travels_as_words(self, i: int, leaf: Any) -> bool:
        return not self.on_mesh[i] and not _forms.is_traced(leaf)

    def _replica_axes(self, i: int) -> tuple[str, ...]:
        used = jax.tree.leaves(tuple(self.specs[i]))
        return tuple(name for name in self.mesh.axis_names if name not in used)

    def _replicas(self, i: int) -> int:
        """How many devices share each shard of a leaf, or 0 if none do."""
        count = math.prod(self.mesh.shape[name] for name in self._replica_axes(i))
        return count if count > 1 else 0
