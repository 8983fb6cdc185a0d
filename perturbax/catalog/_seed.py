"""Starting a run from outside a job, with one full checkpoint."""

from collections.abc import Callable

from perturbax.catalog import _places
from perturbax.catalog._catalog import Catalog, Listing, Traces
from perturbax.errors import StorageError
from perturbax.formats import Name, Record, Stamp
from perturbax.storage import Store


def start_run(
    store: Store,
    stamp: Stamp,
    extras: list[str],
    items: tuple[str, ...],
    write: Callable[[Name, str], int],
) -> None:
    """Claim an empty directory, and commit a checkpoint that counts as forced.

    Args:
        extras: As JSON, for each rank.
        write: Writes the files of the checkpoint with this name to this folder. Returns their size.
    """
    catalog = Catalog(store)
    name = Name(catalog.claim(Listing(frozenset())), 1, "full", stamp.step)
    catalog.mark_pending(Traces(name, len(extras), items))
    size = write(name, _places.first_folder(store, name))
    inline, apart = catalog.put_extras(name, extras)
    record = Record(
        name=name,
        stamp=stamp,
        follows=-1,
        exact=True,
        num_ranks=len(extras),
        size=size + apart,
        extras=inline,
        reason="forced",
        is_final=True,
        items=items,
    )
    catalog.commit(record)
    if not _places.show(store, record, catalog.extras(record)):
        raise StorageError(f"Another program has written to {catalog.where(record.folder)}.")
