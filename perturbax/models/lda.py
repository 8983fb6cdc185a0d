"""Latent Dirichlet allocation by collapsed Gibbs sampling."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln

from perturbax.errors import InputError
from perturbax.models._checks import check_indices, check_positive

__all__ = ["Lda", "distance", "ties"]

State = dict[str, jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lda:
    """Latent Dirichlet allocation by collapsed Gibbs sampling, with its documents.

    The state has a row per document: the `topics` of its tokens, and their `counts`. Word-topic
    counts are rebuilt from the topics in every sweep, so they fit whatever mixture of old and new
    documents a recovery leaves.

    Attributes:
        words: `int32[tokens]`: each token's word, document after document.
        documents: `int32[tokens]`: each token's document.
        slots: `int32[documents, longest]`: each token's index. Padding points past the end.
        places: `int32[tokens]`: where each token is in the flattened `slots`.
        alpha: The Dirichlet prior on each document's topics.
        beta: The Dirichlet prior on each topic's words.
        num_words: The size of the vocabulary.
        num_topics: The number of topics, from 1 to 127.
    """

    words: jax.Array
    documents: jax.Array
    slots: jax.Array
    places: jax.Array
    alpha: float
    beta: float
    num_words: int = dataclasses.field(metadata={"static": True})
    num_topics: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_data(
        cls,
        documents: Sequence[np.ndarray],
        *,
        num_topics: int = 20,
        alpha: float = 1.0,
        beta: float = 1.0,
    ) -> Self:
        """Make the model from its documents.

        Args:
            documents: An array of word numbers for each document, as `datasets.tokenize` gives
                them.
            num_topics: The number of topics, from 1 to 127.
            alpha: The Dirichlet prior on each document's topics.
            beta: The Dirichlet prior on each topic's words.
        """
        lengths = np.array([len(words) for words in documents], int)
        if not lengths.sum():
            raise InputError("There are no words. Give at least one document that has some.")
        if not 1 <= num_topics <= 127:
            raise InputError(f"num_topics is {num_topics}. It must be from 1 to 127.")
        check_positive(alpha=alpha, beta=beta)
        words = np.concatenate([words for words in documents if len(words)])
        check_indices("words", words)
        used = np.arange(lengths.max()) < lengths[:, None]
        slots = np.where(used, np.cumsum(used).reshape(used.shape) - 1, len(words))
        arrays = words, np.nonzero(used)[0], slots, np.flatnonzero(used)
        words_, owners, slots, places = (jnp.asarray(x, jnp.int32) for x in arrays)
        return cls(words_, owners, slots, places, alpha, beta, int(words.max()) + 1, num_topics)

    def init(self, key: jax.Array) -> State:
        """The first state, with a uniformly random topic for each token.

        Args:
            key: The random key for the draws.
        """
        topics = jax.random.randint(key, self.words.shape, 0, self.num_topics, jnp.int32)
        return self._state(topics, self._count(self.documents, len(self.slots), topics))

    def step(self, key: jax.Array, state: State) -> State:
        """One sweep: each token in turn is drawn given the current topics of all the others.

        Args:
            key: The random key for the draws.
            state: A state from `init` or `step`.
        """
        topics = self._topics(state)
        by_word = self._count(self.words, self.num_words, topics)
        # The winner of a race of exponential clocks is an exact draw. Unlike the inverse of the
        # cumulative sum, it keeps two nearby chains with one key together, so pairs vary less.
        speeds = 1 / jax.random.exponential(key, (len(topics), self.num_topics), jnp.float32)
        choices = jnp.arange(self.num_topics, dtype=jnp.int32)
        low = 2 ** self.num_topics.bit_length() - 1

        get = functools.partial(
            lax.dynamic_index_in_dim, axis=0, keepdims=False, allow_negative_indices=False
        )
        put = functools.partial(
            lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False
        )

        def draw(counts: tuple, token: tuple) -> tuple:
            by_document, by_word, total = counts
            document, word, old, speed = token
            own = (choices == old).astype(jnp.float32)
            in_document, in_word = get(by_document, document) - own, get(by_word, word) - own
            total -= own
            weights = (in_document + self.alpha) * (in_word + self.beta) * speed
            weights /= total + self.num_words * self.beta
            # Positive floats order as their bits do, so with the topic in the low bits a plain
            # maximum finds the winner, faster than argmax.
            new = jnp.max(lax.bitcast_convert_type(weights, jnp.int32) & ~low | choices) & low
            own = (choices == new).astype(jnp.float32)
            by_document = put(by_document, in_document + own, document)
            return (by_document, put(by_word, in_word + own, word), total + own), new

        counts = state["counts"], by_word, by_word.sum(axis=0)
        counts, topics = lax.scan(draw, counts, (self.documents, self.words, topics, speeds))
        return self._state(topics, counts[0])

    def loss(self, state: State) -> jax.Array:
        """The negative log probability of the words and their topics.

        Args:
            state: A state from `init` or `step`.
        """
        by_word = self._count(self.words, self.num_words, self._topics(state))
        return -_log_evidence(by_word.T, self.beta) - _log_evidence(state["counts"], self.alpha)

    def _topics(self, state: State) -> jax.Array:
        return state["topics"].reshape(-1)[self.places].astype(jnp.int32)

    def _count(self, rows: jax.Array, num_rows: int, topics: jax.Array) -> jax.Array:
        return jnp.zeros((num_rows, self.num_topics), jnp.float32).at[rows, topics].add(1)

    def _state(self, topics: jax.Array, counts: jax.Array) -> State:
        return {"counts": counts, "topics": jnp.pad(topics.astype(jnp.int8), (0, 1))[self.slots]}


def distance(path: str, new: jax.Array, old: jax.Array) -> jax.Array:
    """A policy's `distance` for `Lda`.

    For each document it is the total variation between two topic mixes, times its length.

    Args:
        path: Not used.
        new: The current topic counts, `[documents, topics]`.
        old: The saved topic counts.
    """
    return jnp.sum(jnp.abs(new - old), axis=1) / 2


def ties(path: str) -> str | None:
    """A policy's or a fault's `ties` for `Lda`: a document's topics go with its counts.

    Args:
        path: A leaf's path.
    """
    return "['counts']" if path == "['topics']" else None


def _log_evidence(counts: jax.Array, prior: float) -> jax.Array:
    """The log probability of sequences with these rows of counts, under a Dirichlet prior."""
    total = counts.shape[1] * prior
    rows = gammaln(total) - gammaln(counts.sum(axis=1) + total)
    return jnp.sum(gammaln(counts + prior) - gammaln(prior)) + jnp.sum(rows)
