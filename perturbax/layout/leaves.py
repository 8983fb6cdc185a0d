"""What is known of each leaf without reading its values."""

import dataclasses
import re
from typing import Any, Literal, Self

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
PER_HOST = "per_host"  # What a `PerHost` adds to the paths of its leaves.


@dataclasses.dataclass(frozen=True)
class ByRank:
    """Stands for the sharding of an array in host memory of which each rank has one row."""

    num_ranks: int
    memory_kind, is_fully_addressable = None, True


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
    def is_per_host(self) -> bool:
        """Whether it describes an `OwnRow`."""
        return isinstance(self.sharding, ByRank)

    @property
    def data(self) -> jax.ShapeDtypeStruct:
        """The shape and type of the numbers held: for typed keys, those of their key data."""
        if is_key(self.dtype):
            return jax.ShapeDtypeStruct((*self.shape, self.dtype.itemsize // 4), np.uint32)
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class OwnRow:
    """A leaf that each rank has for itself. It is saved as one NumPy array `[num_ranks, ...]`."""

    value: Any
    own: Leaf  # Describes `value`.
    num_ranks: int

    @classmethod
    def of(cls, path: str, value: Any, num_ranks: int) -> Self:
        own = describe_leaf(path, value)
        if own.sharding and not own.sharding.is_fully_addressable:
            raise InputError(
                f"state{path} is in a `PerHost`, but lies on the devices of several ranks. Take it "
                "out: a global array is saved as it is."
            )
        return cls(value, own, num_ranks)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.num_ranks, *self.own.shape

    @property
    def dtype(self) -> Any:
        return self.own.dtype

    def row(self) -> np.ndarray:
        """This rank's shard of the array. It may share memory with `value`."""
        return np.asarray(key_data(self.value) if self.own.kind == "jax" else self.value)[None]

    def filled(self, row: np.ndarray) -> Self:
        """Undo `row`: with these values, in a leaf of the kind and in the place that it has now."""
        own, x = self.own, np.array(row[0])
        if own.kind == "jax":
            place = own.sharding if getattr(self.value, "committed", True) else None
            x = like_keys(jax.device_put(x), own.dtype) if is_key(own.dtype) else x
            x = jax.device_put(weaken(jnp.asarray(x)) if own.weak else x, place)
        elif not isinstance(self.value, np.ndarray):
            x = x.item() if own.kind == "python" and x.dtype == own.dtype else x[()]
        return self.of(own.path, x, self.num_ranks)


def is_abstract(x: Any) -> bool:
    """Whether a leaf has no values: it only describes an array, or was donated."""
    x = x.value if isinstance(x, OwnRow) else x
    return isinstance(x, jax.ShapeDtypeStruct) or (isinstance(x, jax.Array) and x.is_deleted())


def is_per_host(path: str) -> bool:
    """Whether a saved leaf was in a `PerHost`."""
    return bool(re.search(rf"\.{PER_HOST}($|[.\[])", path))


def describe(state: PyTree, shardings: PyTree = None) -> tuple[Leaf, ...]:
    """Describe each leaf of `state`. `shardings`, a prefix of its tree, overrides what is found."""
    pairs = jax.tree.leaves_with_path(state)
    given: list[Any] = [None] * len(pairs)
    if shardings is not None:
        given = jax.tree.leaves(jax.tree.broadcast(shardings, state))
    return tuple(
        describe_leaf(jax.tree_util.keystr(path), x, sharding)
        for (path, x), sharding in zip(pairs, given, strict=True)
    )


def describe_leaf(path: str, x: Any, sharding: Sharding | None = None) -> Leaf:
    if isinstance(x, Tracer):
        aval = jax.typeof(x)
        sharding = sharding or _traced_sharding(path, aval.sharding)
        return Leaf(path, x.shape, x.dtype, "jax", aval.weak_type, sharding)
    if isinstance(x, jax.Array | jax.ShapeDtypeStruct):
        weak, sharding = getattr(x, "weak_type", False), sharding or x.sharding
        if isinstance(sharding, NamedSharding):
            _check_reduced(path, sharding.spec)
        return Leaf(path, x.shape, x.dtype, "jax", weak, sharding)
    if isinstance(x, OwnRow):
        kind = "python" if x.own.kind == "python" else "numpy"
        return Leaf(path, x.shape, x.dtype, kind, False, ByRank(x.num_ranks))  # type: ignore
    on_host = isinstance(x, np.ndarray | np.generic)
    if on_host or isinstance(x, int | float | complex):
        array = np.asarray(x)
        if array.dtype == bool or jnp.issubdtype(array.dtype, np.number):
            return Leaf(path, array.shape, array.dtype, "numpy" if on_host else "python")
    raise InputError(
        f"state{path} is a {type(x).__name__} that does not hold machine numbers. A state holds "
        "arrays and scalars: make this a static field, or pass it to `save` as `extra`."
    )


def _check_reduced(path: str, spec: jax.P) -> None:
    if spec.unreduced or spec.reduced:
        raise InputError(
            f"state{path} has the sharding {spec}, and only values without `unreduced` or "
            "`reduced` axes can be saved and restored. Use `jax.reshard` before and after."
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
