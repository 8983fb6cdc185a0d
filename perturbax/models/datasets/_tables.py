"""The data sets that come as tables: Covertype, MovieLens and Jester."""

import numpy as np

from perturbax.errors import InputError
from perturbax.models.datasets._csv import read_table
from perturbax.models.datasets._files import PathLike, find

Ratings = tuple[np.ndarray, np.ndarray, np.ndarray]


def read_covertype(where: PathLike) -> tuple[np.ndarray, np.ndarray]:
    """Read Covertype: `covtype.data` or, failing that, a sample named `covtype-sample*.data`.

    Args:
        where: The file, or the folder that holds it.

    Returns:
        Features as published, `float32[n, 54]`, and labels from 0 to 6, `int32[n]`.
    """
    source = "Get it from https://archive.ics.uci.edu/dataset/31/covertype."
    names = ["covtype.data", "covtype-sample*.data", "covtype*.data", "covtype*.csv"]
    table = read_table(find(where, names, source))
    values = table.values
    if values.shape[1] != 55:
        raise InputError(f"{table.path} has {values.shape[1]} columns, not 55. {source}")
    table.require(_is_whole(values), values, "a whole number")
    labels = values[:, -1]
    table.require((labels >= 1) & (labels <= 7), labels, "a cover type from 1 to 7")
    return values[:, :-1].astype(np.float32), labels.astype(np.int32) - 1


def read_movielens(where: PathLike) -> Ratings:
    """Read a MovieLens `ratings.csv`.

    Args:
        where: The file, or the folder that holds it.

    Returns:
        Users and movies, each renumbered from 0 in order of id, and ratings from 0.5 to 5.
    """
    source = "Unpack ml-latest-small.zip from https://grouplens.org/datasets/movielens/ there."
    table = read_table(find(where, ["ratings.csv"], source), ["userId", "movieId", "rating"])
    users, movies, ratings = table.values.T
    table.require(_is_whole(users), users, "a user's id")
    table.require(_is_whole(movies), movies, "a movie's id")
    table.require((ratings >= 0.5) & (ratings <= 5), ratings, "a rating from 0.5 to 5")
    users, movies = (np.unique(ids, return_inverse=True)[1] for ids in (users, movies))
    return users.astype(np.int32), movies.astype(np.int32), ratings.astype(np.float32)


def read_jester(where: PathLike) -> Ratings:
    """Read a Jester sheet saved as CSV: a row per user, with a count and then each joke's rating.

    Args:
        where: The file, or the folder that holds it.

    Returns:
        Users, jokes and ratings from -10 to 10, without the 99s that mean "not rated".
    """
    source = (
        "Get a sheet from https://eigentaste.berkeley.edu/dataset/ and save it there as CSV, "
        "under a name that starts with jester."
    )
    table = read_table(find(where, ["jester*.csv"], source))
    counts, ratings = table.values[:, 0], table.values[:, 1:]
    rated = ratings != 99
    expected = "the number of jokes rated"
    table.require(_is_whole(counts) & (counts >= 0) & (counts <= rated.shape[1]), counts, expected)
    table.require(~rated | (np.abs(ratings) <= 10), ratings, "a rating from -10 to 10, or 99,")
    users, jokes = np.nonzero(rated)
    return users.astype(np.int32), jokes.astype(np.int32), ratings[rated].astype(np.float32)


def _is_whole(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values) & (values == np.round(values))
