"""The durable level: full checkpoints in Orbax's layout, and patches, in a folder or a bucket."""

from perturbax.durable._catalog import Catalog, Listing
from perturbax.durable._destination import Destination
from perturbax.durable._exporters import Contents, Part, write_orbax, write_safetensors
from perturbax.durable._history import History, read_history
from perturbax.durable._inspect import DirectoryInfo, inspect_directory
from perturbax.durable._misplaced import check_not_misplaced, run_above
from perturbax.durable._nodes import Node, read_nodes
from perturbax.durable._origin import Origin, find_origin
from perturbax.durable._patchers import Patcher, make_patcher
from perturbax.durable._plain import Plain, list_plain, read_notes
from perturbax.durable._plain_extras import read_extras
from perturbax.durable._preservation import looks_at_metrics
from perturbax.durable._read import ChainReader, Route
from perturbax.durable._read_plain import PlainReader
from perturbax.durable._retention import Keep, patience
from perturbax.durable._saves import Save, list_saves
from perturbax.durable._stored import BadFileError, Fault
from perturbax.durable._tail import Tail, find_tail
from perturbax.durable._view import Outline
from perturbax.durable._writer import Chain, Writer
from perturbax.storage import Store, is_url, open_store

__all__ = [
    "BadFileError",
    "Catalog",
    "Chain",
    "ChainReader",
    "Contents",
    "Destination",
    "DirectoryInfo",
    "Fault",
    "History",
    "Keep",
    "Listing",
    "Node",
    "Origin",
    "Outline",
    "Part",
    "Patcher",
    "Plain",
    "PlainReader",
    "Route",
    "Save",
    "Store",
    "Tail",
    "Writer",
    "check_not_misplaced",
    "find_origin",
    "find_tail",
    "inspect_directory",
    "is_url",
    "list_plain",
    "list_saves",
    "looks_at_metrics",
    "make_patcher",
    "open_store",
    "patience",
    "read_extras",
    "read_history",
    "read_nodes",
    "read_notes",
    "run_above",
    "write_orbax",
    "write_safetensors",
]
