"""Matrix factorisation by alternating least squares."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from perturbax.errors import InputError
from perturbax.models._checks import check_indices, check_positive

__all__ = ["Factorization"]

State = dict[str, jax.Array]


class _Bucket(NamedTuple):
    """Rows with about as many ratings each, padded to one width."""

    columns: jax.Array  # int32[rows, width]; padding points one past the last column.
    values: jax.Array  # [rows, width]; padding is 0.


class _Sparse(NamedTuple):
    """A matrix with few ratings, as buckets of rows."""

    buckets: list[_Bucket]
    order: jax.Array  # Where each row is among the buckets' rows, laid end to end.

    def fit(self, other: jax.Array, ridge: float) -> jax.Array:
        other = jnp.pad(other, ((0, 1), (0, 0)))
        fitted = []
        for columns, values in self.buckets:
            seen = other[columns]
            if columns.shape[1] < other.shape[1]:
                # Most rows have fewer ratings than factors, and the dual system is smaller.
                weights = _solve(jnp.einsum("nik,njk->ijn", seen, seen), values.T, ridge)
                fitted.append(jnp.sum(weights.T[:, :, None] * seen, axis=1))
            else:
                gram = jnp.einsum("nwi,nwj->ijn", seen, seen)
                fitted.append(_solve(gram, jnp.einsum("nwi,nw->in", seen, values), ridge).T)
        return jnp.concatenate(fitted)[self.order]

    def squared_error(self, own: jax.Array, other: jax.Array) -> jax.Array:
        other = jnp.pad(other, ((0, 1), (0, 0)))
        ends = np.cumsum([len(bucket.values) for bucket in self.buckets])
        parts = jnp.split(own[jnp.argsort(self.order)], ends[:-1])
        errors = [
            jnp.sum((jnp.einsum("nk,nwk->nw", part, other[columns]) - values) ** 2)
            for part, (columns, values) in zip(parts, self.buckets, strict=True)
        ]
        return jnp.sum(jnp.stack(errors))


class _Dense(NamedTuple):
    """A matrix with most ratings present, where sums over them are plain matmuls."""

    rated: jax.Array  # [columns, rows]: 1 or 0.
    values: jax.Array  # [columns, rows]: 0 where there is no rating.

    def fit(self, other: jax.Array, ridge: float) -> jax.Array:
        i, j = np.triu_indices(other.shape[1])
        pair = np.zeros((other.shape[1],) * 2, int)
        pair[i, j] = pair[j, i] = np.arange(len(i))
        gram = ((other.T[i] * other.T[j]) @ self.rated)[pair]
        return _solve(gram, other.T @ self.values, ridge).T

    def squared_error(self, own: jax.Array, other: jax.Array) -> jax.Array:
        predicted = sum(b[:, None] * a[None, :] for a, b in zip(own.T, other.T, strict=True))
        return jnp.sum((self.rated * predicted - self.values) ** 2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factorization:
    """Matrix factorisation by alternating least squares, with its ratings.

    Ratings ≈ `left @ right.T`. The state's `left` has a row per user, and `right` a row per item.

    Attributes:
        by_user: The ratings, as `from_data` arranges them for fitting `left`.
        by_item: The ratings, arranged for fitting `right`.
        ridge: The weight of the penalty on the factors' squares. It must be positive.
        shape: The numbers of users, items and factors.
    """

    by_user: _Sparse | _Dense
    by_item: _Sparse | _Dense
    ridge: float
    shape: tuple[int, int, int] = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_data(
        cls, users: np.ndarray, items: np.ndarray, ratings: np.ndarray, *, rank: int, ridge: float
    ) -> Self:
        """Make the model from ratings, given as three arrays of one length.

        Args:
            users: Each rating's user, counted from 0.
            items: Each rating's item, counted from 0. A user may rate an item only once.
            ratings: Each rating's value.
            rank: The number of factors.
            ridge: The weight of the penalty on the factors' squares. It must be positive.
        """
        if not len(users) == len(items) == len(ratings) > 0:
            raise InputError("Give a user, an item and a value for each of one or more ratings.")
        check_positive(rank=rank, ridge=ridge)  # With no ridge, some rows have no fit.
        check_indices("users", users)
        check_indices("items", items)
        m, n = int(users.max()) + 1, int(items.max()) + 1
        if len(np.unique(users.astype(np.int64) * n + items)) < len(ratings):
            raise InputError("A user has rated one item twice. Keep one rating of each pair.")
        if 4 * len(ratings) > m * n:
            rated, values = np.zeros((2, m, n), np.float32)
            rated[users, items], values[users, items] = 1, ratings
            sides = (
                _Dense(*map(jnp.asarray, (rated.T, values.T))),
                _Dense(*map(jnp.asarray, (rated, values))),
            )
        else:
            sides = _bucket(users, items, ratings, m, n), _bucket(items, users, ratings, n, m)
        return cls(*sides, ridge, (m, n, rank))

    def init(self, key: jax.Array) -> State:
        """The first state, with factors drawn uniformly from [0, 1).

        Args:
            key: The random key for the factors.
        """
        (m, n, rank), (a, b) = self.shape, jax.random.split(key)
        return {
            "left": jax.random.uniform(a, (m, rank), jnp.float32),
            "right": jax.random.uniform(b, (n, rank), jnp.float32),
        }

    def step(self, key: jax.Array, state: State) -> State:
        """Fit `left` to `right`, then `right` to that. The old `left` plays no part.

        Args:
            key: Not used.
            state: A state from `init` or `step`.
        """
        left = self.by_user.fit(state["right"], self.ridge)
        return {"left": left, "right": self.by_item.fit(left, self.ridge)}

    def loss(self, state: State) -> jax.Array:
        """What both halves of a step minimise: the squared error plus the ridge penalty.

        Args:
            state: A state from `init` or `step`.
        """
        left, right = state["left"], state["right"]
        penalty = self.ridge * (jnp.sum(left**2) + jnp.sum(right**2))
        return self.by_user.squared_error(left, right) + penalty


def _bucket(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, m: int, n: int) -> _Sparse:
    order = np.argsort(rows, kind="stable")
    columns, values = np.append(columns[order], n), np.append(values[order], 0)
    counts = np.bincount(rows, minlength=m)
    starts = np.cumsum(counts) - counts
    widths = 2 ** np.ceil(np.log2(np.maximum(counts, 1))).astype(int)
    buckets = []
    for width in np.unique(widths):
        members, offsets = np.flatnonzero(widths == width)[:, None], np.arange(width)
        index = np.where(offsets < counts[members], starts[members] + offsets, -1)
        buckets.append(
            _Bucket(jnp.asarray(columns[index], jnp.int32), jnp.asarray(values[index], jnp.float32))
        )
    return _Sparse(buckets, jnp.asarray(np.argsort(np.argsort(widths, kind="stable")), jnp.int32))


def _solve(gram: jax.Array, right: jax.Array, ridge: float) -> jax.Array:
    """Solve `(gram[:, :, n] + ridge · I) x = right[:, n]` for every n.

    Gauss-Jordan elimination with the systems along the last axis vectorises across them, where
    LAPACK would be called once for each. Positive definite matrices need no pivoting.
    """
    size = len(gram)
    system = gram + ridge * jnp.eye(size, dtype=gram.dtype)[:, :, None]
    system = jnp.concatenate([system, right[:, None]], axis=1)

    def eliminate(k: jax.Array, system: jax.Array) -> jax.Array:
        row = (system[k] / system[k, k][None])[None]
        is_pivot = (jnp.arange(size) == k)[:, None, None]
        return jnp.where(is_pivot, row, system - system[:, k][:, None] * row)

    return lax.fori_loop(0, size, eliminate, system)[:, -1]
