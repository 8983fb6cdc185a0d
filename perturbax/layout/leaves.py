"""What is known of each leaf without reading its values."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, Sharding

from perturbax.errors import InputError
from perturbax.layout.words import is_key

PyTree = Any
Axes = tuple[str, ...]  # Names of mesh axes.
HOST_MEMORY = "pinned_host"


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One leaf of a state. `sharding` is None on the host, or where tracing hides it."""

    path: str
    shape: tuple[int, ...]
    dtype: Any
    kind: Literal["jax", "numpy", "python"]
    weak: bool = False
    sharding: Sharding | None = None

    @property
    def mesh(self) -> Mesh | AbstractMesh | None:
        return self.sharding.mesh if isinstance(self.sharding, NamedSharding) else None

    @property
    def spec(self) -> tuple[Axes, ...]:
        """The mesh axes that each dimension is split over."""
        spec = tuple(self.sharding.spec) if isinstance(self.sharding, NamedSharding) else ()
        spec += (None,) * (len(self.shape) - len(spec))
        return tuple((axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in spec)

    @property
    def offloaded(self) -> bool:
        return self.sharding is not None and self.sharding.memory_kind == HOST_MEMORY

    @property
    def data(self) -> jax.ShapeDtypeStruct:
        """The shape and type of the numbers held: for typed keys, those of their key data."""
        if is_key(self.dtype):
            return jax.ShapeDtypeStruct((*self.shape, self.dtype.itemsize // 4), np.uint32)
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


def describe(state: PyTree, shardings: PyTree = None) -> tuple[Leaf, ...]:
    """Describe each leaf of `state`. `shardings`, a prefix of its tree, overrides what is found."""
    pairs = jax.tree.leaves_with_path(state)
    given: list[Any] = [None] * len(pairs)
    if shardings is not None:
        given = jax.tree.leaves(jax.tree.broadcast(shardings, state))
    return tuple(
        _describe(jax.tree_util.keystr(path), x, sharding)
        for (path, x), sharding in zip(pairs, given, strict=True)
    )


def _describe(path: str, x: Any, sharding: Sharding | None) -> Leaf:
    if isinstance(x, Tracer):
        aval = jax.typeof(x)
        sharding = sharding or _traced_sharding(path, aval.sharding)
        return Leaf(path, x.shape, x.dtype, "jax", aval.weak_type, sharding)
    if isinstance(x, jax.Array | jax.ShapeDtypeStruct):
        weak = getattr(x, "weak_type", False)
        return Leaf(path, x.shape, x.dtype, "jax", weak, sharding or x.sharding)
    on_host = isinstance(x, np.ndarray | np.generic)
    if on_host or isinstance(x, int | float | complex):
        array = np.asarray(x)
        if array.dtype == bool or jnp.issubdtype(array.dtype, np.number):
            return Leaf(path, array.shape, array.dtype, "numpy" if on_host else "python")
    raise InputError(
        f"state{path} is a {type(x).__name__} that does not hold machine numbers. A state holds "
        "arrays and scalars: make this a static field, or pass it to `save` as `extra`."
    )


def _traced_sharding(path: str, sharding: NamedSharding) -> NamedSharding | None:
    mesh = sharding.mesh
    kinds = {kind for kind, n in zip(mesh.axis_types, mesh.axis_sizes, strict=True) if n > 1}
    if AxisType.Auto in kinds:
        raise InputError(
            f"state{path} is being traced on a mesh with auto axes, which hides its sharding. "
            "Call `init` outside jit, or pass it `shardings=`."
        )
    return sharding if AxisType.Explicit in kinds else None


def key_data(x: Any) -> Any:
    """The numbers in `x`: `x` itself, unless it holds typed keys."""
    return jax.random.key_data(x) if is_key(x.dtype) else x


def like_keys(data: jax.Array, dtype: Any) -> jax.Array:
    """Undo `key_data` for an array that had this `dtype`."""
    return jax.random.wrap_key_data(data, dtype=dtype) if is_key(dtype) else data


def weaken(x: jax.Array) -> jax.Array:
    """`x` with a weak type. An indexed update keeps the type of the array that it updates."""
    zero = np.zeros((), x.dtype).item()
    return jnp.broadcast_to(zero, x.shape).at[...].set(x)


def move(x: jax.Array, *, to_host: bool) -> jax.Array:
    """`x`, sharded as it is, in the host's memory or the device's."""
    if isinstance(x, Tracer):
        return jax.device_put(x, jax.memory.Space.Host if to_host else jax.memory.Space.Device)
    return jax.device_put(x, x.sharding.with_memory_kind(HOST_MEMORY if to_host else "device"))


def copy(x: Any) -> Any:
    """A copy of any leaf that outlives the donation, or the overwriting, of the original."""
    if isinstance(x, jax.Array) and not isinstance(x, Tracer):
        data = key_data(x)
        place = data.sharding if data.committed else None
        return like_keys(jax.device_put(data, place, may_alias=False), x.dtype)
    return x.copy() if isinstance(x, np.ndarray) else x
