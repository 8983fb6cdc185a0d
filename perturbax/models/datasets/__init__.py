"""Readers for public data sets, in their publishers' formats, gzipped or not.

Each takes the folder that holds the data set's files, or the main file itself.
"""

from perturbax.models.datasets._mnist import read_mnist
from perturbax.models.datasets._tables import read_covertype, read_jester, read_movielens
from perturbax.models.datasets._text import read_newsgroups, read_reuters, tokenize

__all__ = [
    "read_covertype",
    "read_jester",
    "read_mnist",
    "read_movielens",
    "read_newsgroups",
    "read_reuters",
    "tokenize",
]
