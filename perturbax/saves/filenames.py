"""The name of every file in a run's directory.

A file with a save's name in its path is that save's alone. The others make up the *view*: what
Orbax needs under fixed names.
"""

from perturbax.formats import Name

COMMITS, SPARE, PATCHES = "commits/", "spare/", "patches/"
OLD_STEPS = "full/"  # Where formats 1 and 2 kept their steps.
INCIDENTS = "incidents/"
PARTS = COMMITS, OLD_STEPS, SPARE, PATCHES, INCIDENTS
HEALING, TRACE = f"{COMMITS}healing", f"{INCIDENTS}trace"
BEACON = f"{COMMITS}beacon"  # Empty. If it can be read but is not listed, the listing is stale.

# In a step's folder:
LABEL = "_PERTURBAX"  # The name of the checkpoint that Orbax sees there, and a copy of its record.
LEFT = "_PERTURBAX_LEFT"  # The checkpoint is gone, and the pytrees here are the user's own.
STEP_METADATA = "_CHECKPOINT_METADATA"
MARKER = "commit_success.txt"  # In a bucket, Orbax takes a step for finished once this is there.

# In an item's folder:
TREE, SHARDINGS, STRINGS = "_METADATA", "_sharding", "_strings.json"
ARRAYS, MANIFEST = "array_metadatas/process_0", "manifest.ocdbt"


def claim(epoch: str) -> str:
    return f"{COMMITS}{epoch}.writer"


def record(name: Name) -> str:
    return f"{COMMITS}{name}.commit"


def pending(name: Name) -> str:
    """Covers a save while it is written or removed, which tells a crash from damage."""
    return f"{COMMITS}{name}.pending"


def extras(name: Name) -> str:
    return f"{COMMITS}{name}.extras"


def patch(name: Name, rank: int) -> str:
    """By rank first, so that a list of one rank's patches is short, and is one of all patches."""
    return f"{PATCHES}rank{rank}/{name}"


def patch_folder(name: Name) -> str:
    """Where format 1 kept a patch."""
    return f"{PATCHES}{name}/"


def spare_folder(name: Name) -> str:
    """Where a full checkpoint is while it cannot be in its step's folder."""
    return f"{SPARE}{name}/"


def rank_part(name: Name, item: str, rank: int) -> str:
    """The part of an item that `rank` writes."""
    return f"{item}/ocdbt.process_{rank}/{name}/"


def common_part(name: Name, item: str) -> str:
    """The part of an item that rank 0 writes for all."""
    return f"{item}/perturbax/{name}/"


def pack(number: int) -> str:
    """Within a part."""
    return f"d/{number}"


def rank_index(name: Name, item: str, rank: int) -> str:
    return rank_part(name, item, rank) + "index"


def full_index(name: Name, item: str) -> str:
    return common_part(name, item) + "index"


def view_copies(name: Name, item: str) -> str:
    """Where a bucket keeps a checkpoint's own copy of its view."""
    return common_part(name, item) + "view/"


def owner(key: str) -> Name | None:
    """The checkpoint whose name is in the path of a file, if any is."""
    return next(filter(None, map(Name.parse, key.split("/"))), None)
