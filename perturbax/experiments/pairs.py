"""The first paper's eight pairs of model and data, and the settings that each runs with."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from perturbax.errors import InputError
from perturbax.models import cnn, datasets, factorization, lda, logistic

_COVERTYPE_ROWS = 581_012
_CNN_TARGET = 0.08


@dataclasses.dataclass(frozen=True)
class Pair:
    """How to build a model, and how the experiments treat it."""

    folder: str  # Its data, within the data folder.
    build: Callable[[Path, int], Any]  # From that folder and a number of examples; 0 is all.
    examples: int  # Images, rows, users or documents used by default; 0 is all.
    iterations: int = 60  # The target is the fault-free loss after this many,
    target: float | None = None  # unless it is given here.
    blocks: Literal["row", "leaf"] = "row"
    ties: Callable[[str], str | None] | None = None
    distance: Callable[[str, jax.Array, jax.Array], jax.Array] | None = None
    quantises: bool = True  # Whether `delta` applies: it cannot carry discrete assignments.
    batched: bool = True  # Whether runs are faster under vmap than one by one.


def _sample(size: int, examples: int) -> np.ndarray:
    """A fixed random choice of `examples` indices below `size`, in order."""
    if not 0 < examples < size:
        return np.arange(size)
    return np.sort(np.random.default_rng(0).permutation(size)[:examples])


def _mlr_mnist(folder: Path, examples: int) -> logistic.Logistic:
    images, labels = datasets.read_mnist(folder)
    rows = _sample(len(labels), examples)
    # Gradients are sums, so on a subset a greater rate makes the same progress in an epoch.
    return logistic.Logistic.from_data(
        images[rows].reshape(len(rows), -1) / np.float32(255),
        labels[rows],
        batch_size=-(-len(rows) // 6),
        learning_rate=1e-5 * 60_000 / len(rows),
    )


def _mlr_covertype(folder: Path, examples: int) -> logistic.Logistic:
    features, labels = datasets.read_covertype(folder)
    features = (features - features.min(axis=0)) / np.maximum(np.ptp(features, axis=0), 1)
    rows = _sample(len(labels), examples)
    return logistic.Logistic.from_data(
        features[rows],
        labels[rows],
        batch_size=min(1000, len(rows)),
        learning_rate=1e-7 * _COVERTYPE_ROWS / len(rows),
    )


def _factorize(ratings: tuple[np.ndarray, ...], examples: int, rank: int) -> Any:
    kept = np.isin(ratings[0], _sample(int(ratings[0].max(initial=0)) + 1, examples))
    users, items = (np.unique(ids[kept], return_inverse=True)[1] for ids in ratings[:2])
    return factorization.Factorization.from_data(
        users, items, ratings[2][kept], rank=rank, ridge=1.0
    )


def _mf_movielens(folder: Path, examples: int) -> factorization.Factorization:
    return _factorize(datasets.read_movielens(folder), examples, 20)


def _mf_jester(folder: Path, examples: int) -> factorization.Factorization:
    users, jokes, ratings = datasets.read_jester(folder)
    return _factorize((users, jokes, (ratings + 10) / 2), examples, 5)


def _lda(folder: str, read: Callable[[Path], list[str]]) -> Pair:
    def build(path: Path, examples: int) -> lda.Lda:
        texts = read(path)
        documents, _ = datasets.tokenize([texts[i] for i in _sample(len(texts), examples)])
        return lda.Lda.from_data(documents)

    # By sweep 60 a chain on 1,000 documents only wanders, so its loss there marks no progress.
    return Pair(
        folder, build, 1000, iterations=30, ties=lda.ties, distance=lda.distance, quantises=False
    )


def _cnn(folder: Path, examples: int) -> cnn.Cnn:
    """The network, with an iteration of a sixtieth of the steps that it takes to its target."""
    images, labels = datasets.read_mnist(folder)
    rows = _sample(len(labels), examples)
    model = cnn.Cnn.from_data(images[rows] / np.float32(255), labels[rows], steps_per_iteration=30)
    key = jax.random.key(0)
    advance = jax.jit(lambda model, state: (new := model.step(key, state), model.loss(new)))
    state = model.init(key)
    for count in range(1, 1000):
        state, loss = advance(model, state)
        if loss <= _CNN_TARGET:
            return dataclasses.replace(model, steps_per_iteration=-(-count // 2))
    raise InputError(f"The network does not learn the images in {folder}. Check their labels.")


PAIRS = {
    "mlr-mnist": Pair("mnist", _mlr_mnist, 6000),
    "mlr-covertype": Pair("covertype", _mlr_covertype, 0),
    "mf-movielens": Pair("movielens", _mf_movielens, 0, batched=False),
    "mf-jester": Pair("jester", _mf_jester, 5000, batched=False),
    "lda-20news": _lda("20newsgroups", datasets.read_newsgroups),
    "lda-reuters": _lda("reuters21578", datasets.read_reuters),
    "cnn-layer": Pair("mnist", _cnn, 1024, target=_CNN_TARGET, blocks="leaf", batched=False),
    "cnn-shard": Pair("mnist", _cnn, 1024, target=_CNN_TARGET, batched=False),
}


def load(name: str, data: Path | None, examples: int | None) -> Any:
    """Build the model of the pair `name`, on `examples` examples or the pair's own number."""
    pair = PAIRS[name]
    if data is None:
        raise InputError(f"{name} needs data. Pass --data with a folder that holds {pair.folder}/.")
    return pair.build(data / pair.folder, pair.examples if examples is None else examples)
