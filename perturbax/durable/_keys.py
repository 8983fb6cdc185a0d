"""The name of every file in the durable directory. Each is one writer's alone, but for `VIEW`."""

from perturbax.formats import Name

COMMITS, FULL, SPARE, PATCHES = "commits/", "full/", "spare/", "patches/"
PARTS = COMMITS, FULL, SPARE, PATCHES
BEACON = f"{COMMITS}beacon"  # Empty. If it can be read but is not listed, the listing is stale.

# In a full checkpoint's folder:
ITEM = "default"  # Where Orbax's `CheckpointManager` looks for a lone item.
LABEL = "_CHECKPOINT_METADATA"  # It also says which of our checkpoints Orbax sees in the folder.
MARKER = "commit_success.txt"  # In a bucket, Orbax takes a step for finished once this is there.
ENTRIES = LABEL, MARKER, ITEM  # All else in the folder is the user's.
TREE = f"{ITEM}/_METADATA"
SHARDINGS = f"{ITEM}/_sharding"
ARRAYS = f"{ITEM}/array_metadatas/process_0"
MANIFEST = f"{ITEM}/manifest.ocdbt"
# What Orbax needs under fixed names, in the order of writing. perturbax itself reads none of it.
VIEW = LABEL, TREE, SHARDINGS, ARRAYS, MANIFEST, f"{ITEM}/{MARKER}", MARKER


def claim(epoch: str) -> str:
    return f"{COMMITS}{epoch}.writer"


def record(name: Name) -> str:
    return f"{COMMITS}{name}.commit"


def pending(name: Name) -> str:
    """Covers a save while it is written or removed, which tells a crash from damage."""
    return f"{COMMITS}{name}.pending"


def extras(name: Name) -> str:
    return f"{COMMITS}{name}.extras"


def metrics(name: Name, number: int) -> str:
    """Metrics that came after a full checkpoint's record. The highest number has them all."""
    return f"{COMMITS}{name}.metrics{number}"


def patch(name: Name, rank: int) -> str:
    """By rank first, so that a list of one rank's patches is short, and is one of all patches."""
    return f"{PATCHES}rank{rank}/{name}"


def patch_folder(name: Name) -> str:
    """Where format 1 kept a patch."""
    return f"{PATCHES}{name}/"


def step_folder(step: int) -> str:
    """Where Orbax looks for a full checkpoint."""
    return f"{FULL}{step}/"


def spare_folder(name: Name) -> str:
    """Where a full checkpoint is in a file system while Orbax must not see it."""
    return f"{SPARE}{name}/"


def rank_part(name: Name, rank: int) -> str:
    """The part of a full checkpoint's folder that `rank` writes."""
    return f"{ITEM}/ocdbt.process_{rank}/{name}/"


def common_part(name: Name) -> str:
    """The part of a full checkpoint's folder that rank 0 writes for all."""
    return f"{ITEM}/perturbax/{name}/"


def rank_index(name: Name, rank: int) -> str:
    return rank_part(name, rank) + "index"


def full_index(name: Name) -> str:
    return common_part(name) + "index"


def view_copy(name: Name, file: str) -> str:
    """Where a bucket keeps a checkpoint's own copy of a file of `VIEW`."""
    return f"{common_part(name)}view/{file}"


def owner(key: str) -> Name | None:
    """The checkpoint whose name is in the path of a file in a step's folder, if any is."""
    return next(filter(None, map(Name.parse, key.split("/"))), None)
