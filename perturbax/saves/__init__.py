"""The bytes of full checkpoints and patches, and Orbax's layout."""

from perturbax.saves._copying import Rewriter, copy_plain
from perturbax.saves._exporters import (
    Destination,
    ExportContents,
    Part,
    write_orbax,
    write_safetensors,
)
from perturbax.saves._format1 import open_save
from perturbax.saves._full import FullWriter, Written, boxes_to_write, item_names
from perturbax.saves._patchers import Patcher, make_patcher
from perturbax.saves._plain import (
    EXPORT,
    STEP_FOLDER,
    Node,
    Plain,
    has_tree,
    is_finished,
    list_like_steps,
    list_plain,
    read_notes,
    read_object,
    trees,
)
from perturbax.saves._read import ChainReader, Route
from perturbax.saves._read_plain import PlainReader, open_plain, read_extras
from perturbax.saves._safetensors import find_safetensors, is_safetensors, read_exported_step
from perturbax.saves._stored import BadFileError, Entry, Fault, Stored, Units
from perturbax.saves._view import Items, Outline

__all__ = [
    "EXPORT",
    "STEP_FOLDER",
    "BadFileError",
    "ChainReader",
    "Destination",
    "Entry",
    "ExportContents",
    "Fault",
    "FullWriter",
    "Items",
    "Node",
    "Outline",
    "Part",
    "Patcher",
    "Plain",
    "PlainReader",
    "Rewriter",
    "Route",
    "Stored",
    "Units",
    "Written",
    "boxes_to_write",
    "copy_plain",
    "find_safetensors",
    "has_tree",
    "is_finished",
    "is_safetensors",
    "item_names",
    "list_like_steps",
    "list_plain",
    "make_patcher",
    "open_plain",
    "open_save",
    "read_exported_step",
    "read_extras",
    "read_notes",
    "read_object",
    "trees",
    "write_orbax",
    "write_safetensors",
]
