"""Finding out whether a save can be restored, before anyone says what to restore it into."""

from perturbax.durable import _keys
from perturbax.durable._read import Route
from perturbax.durable._stored import BadFileError, Fault, Stored
from perturbax.storage import Store, in_parallel

_MOST_READ = 2**30  # Of a larger part of a full checkpoint, only the sizes of files are checked.


def find_fault(store: Store, route: Route, writers: range) -> Fault | None:
    """The first damage on `route`, in the files that these ranks wrote."""

    def check(stored: Stored) -> Fault | None:
        try:
            for rank in writers:
                _check_part(stored, rank)
        except BadFileError as error:
            return error.fault
        return None

    saves = [Stored(store, entry) for entry in route.entries if entry.version > 1]
    return next(filter(None, in_parallel(check, saves, width=4)), None)


def _check_part(stored: Stored, rank: int) -> None:
    name = stored.entry.name
    if name.is_patch:
        stored.check_patch(rank, quick=False)
        return
    packs = stored.rank_index(rank).packs
    files = [pack._replace(path=_keys.rank_part(name, rank) + pack.path) for pack in packs]
    files += stored.full_index().files if rank == 0 else ()
    quick = sum(file.size for file in files) > _MOST_READ
    for file in files:
        stored.check(file, quick=quick)
