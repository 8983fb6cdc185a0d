"""A state's leaves as they are recorded, and the shards that they are stored in."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from perturbax.errors import InputError
from perturbax.layout.boxes import Box, box_of, box_shape, holders, whole
from perturbax.layout.leaves import Leaf, key_data

Pieces = dict[Box, np.ndarray]


@dataclasses.dataclass(frozen=True)
class StoredLeaf:
    """A leaf without its devices. Typed keys are stored as their data."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    kind: str
    weak: bool
    data_shape: tuple[int, ...]
    data_dtype: str
    grid: tuple[int, ...]  # Shards along each dimension of the data.

    @classmethod
    def of(cls, leaf: Leaf) -> "StoredLeaf":
        data = leaf.data
        shard = box_shape(next(iter(ranks_holding(leaf)), whole(data.shape)))
        grid = tuple(n // size if n else 1 for n, size in zip(data.shape, shard, strict=True))
        dtype = str(leaf.dtype)
        return cls(
            leaf.path, leaf.shape, dtype, leaf.kind, leaf.weak, data.shape, data.dtype.name, grid
        )

    @classmethod
    def from_json(cls, fields: list[Any]) -> "StoredLeaf":
        return cls(*(tuple(x) if isinstance(x, list) else x for x in fields))  # type: ignore

    def to_json(self) -> list[Any]:
        return list(vars(self).values())

    @property
    def numbers(self) -> np.dtype:
        return jnp.dtype(self.data_dtype)

    @property
    def num_shards(self) -> int:
        return 0 if 0 in self.data_shape else math.prod(self.grid)

    def boxes(self) -> list[Box]:
        """The shards, in row-major order. An empty leaf has none."""
        sides = [
            [(i * (n // parts), (i + 1) * (n // parts)) for i in range(parts if n else 0)]
            for n, parts in zip(self.data_shape, self.grid, strict=True)
        ]
        return list(itertools.product(*sides))

    def nbytes(self, box: Box | None = None) -> int:
        return math.prod(self.data_shape if box is None else box_shape(box)) * self.numbers.itemsize

    def view(self, data: np.ndarray, box: Box) -> np.ndarray:
        """The bytes of a box as its values."""
        return data.view(self.numbers).reshape(box_shape(box))


def is_host_local(leaf: Leaf) -> bool:
    """Whether each process has its own whole `leaf`, which must then be the same on all."""
    return leaf.sharding is None or (jax.process_count() > 1 and leaf.sharding.is_fully_addressable)


def ranks_holding(leaf: Leaf) -> dict[Box, list[int]]:
    """The ranks that hold each shard of the leaf's data, in row-major order, the owner first."""
    shape = leaf.data.shape
    if 0 in shape:
        return {}
    if leaf.sharding is None or is_host_local(leaf):
        return {whole(shape): list(range(jax.process_count()))}
    tail = whole(shape[len(leaf.shape) :])
    return {
        box + tail: list(dict.fromkeys(device.process_index for device in devices))
        for box, devices in sorted(holders(leaf.sharding, leaf.shape).items())
    }


def local_shards(leaf: Leaf, x: Any) -> dict[Box, Any]:
    """The shards of `x` that this process holds, still where they are."""
    if 0 in leaf.shape:
        return {}
    data = key_data(x) if leaf.kind == "jax" else x
    if is_host_local(leaf):
        return {whole(leaf.data.shape): data}
    return {box_of(shard.index, data.shape): shard.data for shard in data.addressable_shards}


def check_template(template: Sequence[Leaf], stored: Sequence[StoredLeaf], source: object) -> None:
    """Raise unless `template` has the leaves that were stored. Nothing is cast or filled in."""
    fix = "Pass a template like the saved state, and convert it after `restore`."
    paths, saved = [leaf.path for leaf in template], [leaf.path for leaf in stored]
    if paths != saved:
        problems = [f"state{p} is in {source} but not in the template" for p in {*saved} - {*paths}]
        problems += [
            f"state{p} is in the template but not in {source}" for p in {*paths} - {*saved}
        ]
        problems = sorted(problems) or [f"The template orders its leaves otherwise than {source}"]
        more = f", and {len(problems) - 4} more" if len(problems) > 4 else ""
        raise InputError(f"{'; '.join(problems[:4])}{more}. {fix}")
    for leaf, old in zip(template, stored, strict=True):
        if leaf.shape != old.shape or not _same_type(leaf, old):
            raise InputError(
                f"state{leaf.path} is {leaf.dtype}{list(leaf.shape)} in the template but "
                f"{old.dtype}{list(old.shape)} in {source}. {fix}"
            )


def _same_type(leaf: Leaf, old: StoredLeaf) -> bool:
    if str(leaf.dtype) == old.dtype:
        # Without x64, JAX would narrow a 64-bit value on its way to the device.
        narrowed = jax.dtypes.canonicalize_dtype(old.numbers) != old.numbers
        return not (leaf.kind == "jax" and narrowed)
    # A Python scalar has no width: the first jitted step turns it into an array.
    if leaf.kind == "python" and old.dtype == old.data_dtype:
        return leaf.dtype.kind == {"u": "i", "V": "f"}.get(old.numbers.kind, old.numbers.kind)
    return (
        old.kind == "python" and str(leaf.dtype) == jax.dtypes.canonicalize_dtype(old.numbers).name
    )
