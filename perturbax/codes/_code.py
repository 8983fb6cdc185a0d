"""Codes: checksums of equally shaped shards, from which lost ones can be rebuilt."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from perturbax.codes import _audit, _leaves, _plans, _trees
from perturbax.codes._forms import as_array, describe, is_traced, place_like
from perturbax.codes._leaves import run
from perturbax.codes._matrices import MAX_PIECES, Matrices
from perturbax.codes._plans import Plan, TooManyLossesError, make_plan
from perturbax.counts import whole_number
from perturbax.errors import InputError

PyTree = Any


@dataclasses.dataclass(frozen=True, repr=False)
class Code:
    """A code that adds checksums to shards, so that as many pieces as checksums can be lost.

    Build one with `exact` or `gaussian`. Shards and checksums are the *pieces* of a stripe: data
    shard `i` is piece `i`, and checksum `j` is piece `num_data + j`. Methods are pure and work
    under `jit`. NumPy leaves are handled in NumPy, and come back as NumPy.

    Attributes:
        kind: "exact", "gaussian", "vandermonde" or "cauchy".
        num_data: The number of data shards.
        num_checksums: The number of checksums, which is how many pieces may be lost.
        seed: Chooses the weights. Decode with the seed that encoded.
    """

    kind: str
    num_data: int
    num_checksums: int
    seed: int

    def __repr__(self) -> str:
        return repr(self._matrices)

    @property
    def exact(self) -> bool:
        """Whether every leaf decodes bit for bit."""
        return self._matrices.exact

    @property
    def matrix(self) -> np.ndarray:
        """The weights, `[num_checksums * num_parts, num_data * num_parts]`; read-only.

        For the exact code they are `uint32` zeros and ones. They act modulo 2^32 on shards that
        are padded with zero words and cut into `num_parts` consecutive parts.
        """
        return self._matrices.weights

    @property
    def num_parts(self) -> int:
        """The number of rows or columns of `matrix` per piece."""
        return len(self.matrix) // self.num_checksums

    def encode(self, shards: PyTree) -> PyTree:
        """Compute the checksums of the shards.

        Every array in the result has a leading axis of `num_checksums`.

        Args:
            shards: A pytree whose leaves have a leading axis of `num_data`.
        """
        _, leaves, structure = _trees.stacked_leaves(self._matrices, shards)
        sums = [_trees.as_entry(run(_leaves.encode, self._matrices, x), x.dtype) for x in leaves]
        return structure.unflatten(sums)

    def decode(self, shards: PyTree, checksums: PyTree, lost: Iterable[int] | Plan) -> PyTree:
        """Return `shards` with the lost ones rebuilt. Lost pieces may hold anything.

        Args:
            shards: A pytree whose leaves have a leading axis of `num_data`.
            checksums: What `encode` returned for the shards.
            lost: Concrete indices of the lost pieces, or the result of `plan`. Shard `i` is piece
                `i`, and checksum `j` is piece `num_data + j`.

        Raises:
            TooManyLossesError: If more than `num_checksums` pieces are lost.
        """
        plan = lost if isinstance(lost, Plan) else self.plan(lost)
        if plan.code != self._matrices:
            raise InputError(f"The plan is for {plan.code}. Make one with the `plan` of {self}.")
        leaves, structure = _trees.match(self._matrices, shards, checksums)
        rebuilt = []
        for name, rows, stored in leaves:
            _trees.require_digits(name, rows.dtype, plan)
            if rows.size and plan.targets.size:
                rows = place_like(run(_leaves.decode, self._matrices, rows, stored, plan), rows)
            rebuilt.append(rows)
        return structure.unflatten(rebuilt)

    def plan(self, lost: Iterable[int]) -> Plan:
        """A loss pattern as an opaque pytree, which `decode` accepts in place of `lost`.

        A jitted function that takes it as an argument compiles once for all patterns of a size.

        Args:
            lost: The indices of the lost pieces.
        """
        lost = self._indices(lost)
        return make_plan(self._matrices, lost, len(lost))

    def decoding_matrix(self, lost: Iterable[int]) -> tuple[np.ndarray, tuple[int, ...]]:
        """The weights that rebuild the lost data shards, and the surviving pieces they read.

        `weights @ (the parts of those pieces)` gives the parts of the lost data shards, both in
        increasing order of index. For the exact code the product is in `uint32`, modulo 2^32.

        Args:
            lost: The indices of the lost pieces.
        """
        weights, sources = _plans.direct_matrix(self.matrix, plan := self.plan(lost))
        return weights * _plans.solver_for(self.matrix, plan).gain, sources

    def condition_number(self, lost: Iterable[int]) -> float:
        """The 2-norm condition number of the system that decoding solves; 1 for the exact code.

        Args:
            lost: The indices of the lost pieces.
        """
        missing, kept = _plans.split_losses(self._matrices, self._indices(lost))
        if self.exact or not missing:
            return 1.0
        return float(np.linalg.cond(self.matrix[np.ix_(kept, missing)]))

    def digits_lost(self, lost: Iterable[int]) -> float:
        """The decimal digits that decoding can cost; 0 for the exact code.

        A rebuilt value is off by at most about `10**digits * eps` times the largest value that any
        shard has in the same place. Unlike the condition number, this counts the rounding of the
        surviving shards too, which matters even when only one is lost.

        Args:
            lost: The indices of the lost pieces.
        """
        return _plans.digits_lost(self._matrices, self._indices(lost))

    def difference(self, old: PyTree, new: PyTree) -> PyTree:
        """Compute the change between two values of one shard, for `update`.

        Args:
            old: The shard as it was encoded, without the leading axis.
            new: The same shard now.
        """
        if jax.tree.structure(old) != jax.tree.structure(new):
            raise InputError(
                f"The old shard is a {jax.tree.structure(old)} and the new one a "
                f"{jax.tree.structure(new)}. Encode again when the structure changes."
            )

        def subtract(path: Any, old: Any, new: Any) -> Any:
            name = f"shard{jax.tree_util.keystr(path)}"
            old, new = as_array(name, old), as_array(name, new)
            if describe(old) != describe(new):
                raise InputError(
                    f"{name} was {describe(old)} and is now {describe(new)}. "
                    "Encode again when a shape or a dtype changes."
                )
            return _trees.as_entry(run(_leaves.difference, self._matrices, new, old), new.dtype)

        return jax.tree.map_with_path(subtract, old, new)

    def update(self, checksums: PyTree, index: int | jax.Array, change: PyTree) -> PyTree:
        """Return the checksums after one shard has changed, without reading any shard.

        Args:
            checksums: The checksums from before the change.
            index: The index of the shard that changed.
            change: What `difference` returned for it.
        """
        if not is_traced(index):
            index, last = whole_number("index", np.asarray(index).tolist(), 0), self.num_data - 1
            if index > last:
                raise InputError(f"index is {index}, but {self} has shards 0 to {last}.")
        if jax.tree.structure(checksums) != jax.tree.structure(change):
            raise InputError("The change fits other checksums. Use this code's `difference`.")

        def add(path: Any, stored: Any, change: Any) -> Any:
            if (stored.dtype, stored.shape) != (change.dtype, (self.num_checksums, *change.shape)):
                raise InputError(
                    f"checksums{jax.tree_util.keystr(path)} is {describe(stored)}, which does not "
                    f"fit a change of {describe(change)}. Pass one shard, with no leading axis, to "
                    "`difference`."
                )
            return run(_leaves.add, self._matrices, stored, change, index)

        return jax.tree.map_with_path(add, checksums, change)

    def check(self, shards: PyTree, checksums: PyTree, lost: Iterable[int] = ()) -> jax.Array:
        """Whether the surviving pieces agree, as a boolean array.

        As many corrupt pieces as there are spare checksums, `num_checksums - len(lost)`, are
        always noticed, except for changes within the rounding of an approximate code.

        Args:
            shards: A pytree whose leaves have a leading axis of `num_data`.
            checksums: What `encode` returned for the shards.
            lost: Pieces that are known to be lost, as for `decode`.
        """
        lost = self._indices(lost)
        _audit.require_spare(self._matrices, lost, 1, "Detecting corruption")
        leaves, _ = _trees.match(self._matrices, shards, checksums)
        return _audit.agree(leaves, self.plan(lost))

    def repair(
        self, shards: PyTree, checksums: PyTree, lost: Iterable[int] = ()
    ) -> tuple[PyTree, _audit.RepairInfo]:
        """Decode, and also find and rebuild one corrupt piece. It takes two spare checksums.

        With only two spare checksums, two corrupt pieces can pass for a single other one; with
        three they cannot.

        Args:
            shards: A pytree whose leaves have a leading axis of `num_data`.
            checksums: What `encode` returned for the shards.
            lost: Pieces that are known to be lost, as for `decode`.

        Returns:
            The shards, and `info`. Read `info.status`, a `Status`, before using them. `info.piece`
            is the piece that was repaired, or -1.
        """
        lost = self._indices(lost)
        _audit.require_spare(self._matrices, lost, 2, "Locating a corrupt shard")
        leaves, _ = _trees.match(self._matrices, shards, checksums)
        plan, info = _audit.locate(self._matrices, leaves, lost)
        return self.decode(shards, checksums, plan), info

    @functools.cached_property
    def _matrices(self) -> Matrices:
        """What the rest of this package computes with. It is private only to the package."""
        return Matrices(self.kind, self.num_data, self.num_checksums, self.seed)

    def _indices(self, lost: Iterable[int]) -> tuple[int, ...]:
        count = self._matrices.num_pieces
        lost = _plans.as_indices(lost, count, f"the pieces of {self} are numbered 0 to {count - 1}")
        if len(lost) > self.num_checksums:
            raise TooManyLossesError(
                f"{len(lost)} pieces are lost, {list(lost)}, but {self} can rebuild at most "
                f"{self.num_checksums}, lost checksums included. Restore from a checkpoint."
            )
        return lost


def exact(num_data: int, num_checksums: int, *, seed: int = 0) -> Code:
    """A code on 32-bit words that rebuilds any `num_checksums` losses bit for bit.

    Args:
        num_data: The number of data shards.
        num_checksums: The number of checksums, which is how many pieces may be lost.
        seed: Chooses the weights. Decode with the seed that encoded.

    >>> code = exact(3, 2)
    >>> shards = np.array([[1.5, -0.0], [np.inf, 2.0], [3.0, 1e-320]])
    >>> checksums = code.encode(shards)
    >>> shards[[0, 2]] = np.nan
    >>> code.decode(shards, checksums, lost=[0, 2]).tolist()
    [[1.5, -0.0], [inf, 2.0], [3.0, 1e-320]]
    """
    return _build("exact", num_data, num_checksums, seed)


def gaussian(num_data: int, num_checksums: int, *, seed: int = 0) -> Code:
    """A code of floating-point sums with normally distributed weights, so decoding rounds.

    From Chen et al., "Fault Tolerant High Performance Computing by a Coding Approach". Only
    float32, float64 and complex leaves are weighted; the rest are carried exactly. No rebuilt
    value is below the least that its shard had, and NaN and the infinities come back in place.

    Args:
        num_data: The number of data shards.
        num_checksums: The number of checksums, which is how many pieces may be lost.
        seed: Chooses the weights. Decode with the seed that encoded.
    """
    return _build("gaussian", num_data, num_checksums, seed)


def vandermonde(num_data: int, num_checksums: int) -> Code:
    """A badly conditioned floating-point code, to compare with `gaussian`.

    Checksum `j` gives shard `i` a weight in proportion to `((i + 1) / num_data) ** j`.

    Args:
        num_data: The number of data shards.
        num_checksums: The number of checksums, which is how many pieces may be lost.
    """
    return _build("vandermonde", num_data, num_checksums, 0)


def cauchy(num_data: int, num_checksums: int) -> Code:
    """A floating-point code that is conditioned even worse than `vandermonde`, for comparison.

    Checksum `j` gives shard `i` a weight in proportion to `1 / (i + j + 1)`.

    Args:
        num_data: The number of data shards.
        num_checksums: The number of checksums, which is how many pieces may be lost.
    """
    return _build("cauchy", num_data, num_checksums, 0)


def _build(kind: str, num_data: int, num_checksums: int, seed: int) -> Code:
    sizes = whole_number("num_data", num_data), whole_number("num_checksums", num_checksums)
    if sum(sizes) > MAX_PIECES:
        raise InputError(
            f"A code has at most {MAX_PIECES} shards and checksums together, not {sum(sizes)}. "
            "Split the shards into groups, as `codes.grouped_weighted_checksum` does."
        )
    return Code(kind, *sizes, whole_number("seed", seed, least=0))
