"""What is stored, as typed records. Each is checked once, when it is decoded.

`docs/formats.md` describes the files. `format1` and `format2` turn older ones into these types.
"""

from perturbax.formats._blocks import Coding, StoredBlockMap, StoredGroup, StoredPool
from perturbax.formats._capture import Capture, Stamp, Tally, Wanted
from perturbax.formats._fields import stays_inside
from perturbax.formats._headers import (
    Counters,
    Generation,
    GroupMember,
    PlacementRule,
    SnapshotHeader,
)
from perturbax.formats._journal import Healing, Incident, Kind, LogEntry, Span, Trace, Trouble
from perturbax.formats._matching import (
    Allow,
    Match,
    Rename,
    dotted_name,
    find_renamed,
    match_template,
    pair_leaves,
    pair_paths,
    path_of,
)
from perturbax.formats._paths import HiddenKeys, Keys, find_hidden_keys, keys_of, names_of, nest
from perturbax.formats._records import (
    DEFAULT_ITEM,
    EPOCH,
    File,
    FullIndex,
    Name,
    PatchHeader,
    RankIndex,
    Reason,
    Record,
    StoredChunk,
    is_item_name,
)
from perturbax.formats._schema import Holders, Schema, StoredLeaf, is_host_local
from perturbax.formats._seal import (
    FORMAT,
    LARGEST_SEALED,
    digest,
    frame,
    header_size,
    seal,
    unseal,
    version_of,
)
from perturbax.formats._slices import Shares, distinct_replicas, share_out
from perturbax.formats._table import Table

__all__ = [
    "DEFAULT_ITEM",
    "EPOCH",
    "FORMAT",
    "LARGEST_SEALED",
    "Allow",
    "Capture",
    "Coding",
    "Counters",
    "File",
    "FullIndex",
    "Generation",
    "GroupMember",
    "Healing",
    "HiddenKeys",
    "Holders",
    "Incident",
    "Keys",
    "Kind",
    "LogEntry",
    "Match",
    "Name",
    "PatchHeader",
    "PlacementRule",
    "RankIndex",
    "Reason",
    "Record",
    "Rename",
    "Schema",
    "Shares",
    "SnapshotHeader",
    "Span",
    "Stamp",
    "StoredBlockMap",
    "StoredChunk",
    "StoredGroup",
    "StoredLeaf",
    "StoredPool",
    "Table",
    "Tally",
    "Trace",
    "Trouble",
    "Wanted",
    "digest",
    "distinct_replicas",
    "dotted_name",
    "find_hidden_keys",
    "find_renamed",
    "frame",
    "header_size",
    "is_host_local",
    "is_item_name",
    "keys_of",
    "match_template",
    "names_of",
    "nest",
    "pair_leaves",
    "pair_paths",
    "path_of",
    "seal",
    "share_out",
    "stays_inside",
    "unseal",
    "version_of",
]
