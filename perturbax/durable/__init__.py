"""The durable level: full checkpoints in Orbax's layout, and patches, in a folder or a bucket."""

from perturbax.durable._catalog import Catalog, Listing
from perturbax.durable._history import History, read_history
from perturbax.durable._inspect import DirectoryInfo, inspect_directory
from perturbax.durable._misplaced import check_not_misplaced, run_above
from perturbax.durable._patchers import Patcher, make_patcher
from perturbax.durable._plain import Plain, leaf_names, read_plain
from perturbax.durable._read import ChainReader, Route
from perturbax.durable._stored import BadFileError, Fault
from perturbax.durable._view import Outline
from perturbax.durable._writer import Chain, Writer
from perturbax.durable.stores import Store, is_url, open_store

__all__ = [
    "BadFileError",
    "Catalog",
    "Chain",
    "ChainReader",
    "DirectoryInfo",
    "Fault",
    "History",
    "Listing",
    "Outline",
    "Patcher",
    "Plain",
    "Route",
    "Store",
    "Writer",
    "check_not_misplaced",
    "inspect_directory",
    "is_url",
    "leaf_names",
    "make_patcher",
    "open_store",
    "read_history",
    "read_plain",
    "run_above",
]
