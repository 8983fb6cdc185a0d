"""A sharded state as a few buffers per device, and back.

Collectives are cheaper on a few large arrays than on many leaves. So each device joins its shards
of all the leaves into one buffer of words, and one of values for each floating-point type.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from perturbax.codes import _forms
from perturbax.codes._packing import lift_share, pack, share_counts, unpack
from perturbax.codes._rows import Rows
from perturbax.codes._symbols import Symbols, lower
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

    def pack(self, shards: Sequence[jax.Array]) -> Buffers:
        """Under `shard_map`: this device's buffers, each a vector of equal segments."""
        symbols, count = [], self.stripes.num_segments
        for i, shard in enumerate(shards):
            index = lax.axis_index(self._replica_axes(i)) if self.replicas(i) else 0
            symbols.append(lift_share(shard, self.stripes.code.exact, self.replicas(i), index))
        words, *values = pack(self.stripes, symbols)
        buffers = {"uint32": words} if words.size else {}
        for dtype in sorted({str(x.dtype) for x in values if x.size}):
            own, start = [x for x in values if x.dtype == dtype], 0
            rows = Rows.of(jnp.zeros(sum(map(len, own)), dtype), count, by_column=True)
            for x in own:
                rows, start = rows.with_columns(start, x), start + len(x) // count
            buffers[dtype] = rows.array.ravel()
        return buffers

    def unpack(self, buffers: Buffers, shards: Sequence[jax.Array], lost: jax.Array) -> list[Any]:
        """Under `shard_map`: undo `pack`, keeping the weighted leaves of a host that survived."""
        exact, count, leaves = self.stripes.code.exact, self.stripes.num_segments, []
        counts = [share_counts(x, exact, self.replicas(i)) for i, x in enumerate(shards)]
        words = unpack([buffers["uint32"]], [Symbols(each.words) for each in counts])
        starts = dict.fromkeys(buffers, 0)
        for i, (shard, symbols) in enumerate(zip(shards, words, strict=True)):
            if self.replicas(i) and shard.size:
                symbols = Symbols(lax.all_gather(symbols.words, self._replica_axes(i), tiled=True))
            elif counts[i].values:
                key, size = str(jnp.finfo(shard.dtype).dtype), -(-counts[i].values // count)
                values = Rows.of(buffers[key], count, by_column=True).columns(starts[key], size)
                symbols, starts[key] = Symbols(symbols.words, values), starts[key] + size
            new = lower(symbols, shard.shape, shard.dtype) if shard.size else shard
            new = new if symbols.values is None else jnp.where(lost, new, shard)
            leaves.append(_forms.keep_weak_type(new, shard))
        return leaves

    def _travels_as_words(self, i: int, leaf: Any) -> bool:
        return not self.on_mesh[i] and not _forms.is_traced(leaf)

    def _replica_axes(self, i: int) -> tuple[str, ...]:
        used = jax.tree.leaves(tuple(self.specs[i]))
        return tuple(name for name in self.mesh.axis_names if name not in used)

    def replicas(self, i: int) -> int:
        """How many devices share each shard of a leaf, or 0 if none do."""
        count = math.prod(self.mesh.shape[name] for name in self._replica_axes(i))
        return count if count > 1 else 0
