"""The claims that a job made before it restarted in place, so that it takes no run back.

A job that restores and then claims its directory is the newest writer. That is right if the
scheduler started it. But a superseded job can fail of something else before it finds out, and
would then restart and oust its successor.
"""

import ctypes
import mmap

from perturbax.durable import Catalog, Listing
from perturbax.errors import SupersededError
from perturbax.formats import digest

_MOST_RUNS = 1024  # Of one job. Further ones are not remembered.


class _Claim(ctypes.Structure):
    _fields_ = (("run", ctypes.c_char * 32), ("number", ctypes.c_int64))


_claims: "ctypes.Array[_Claim] | tuple[()]" = ()
_checked: set[bytes] = set()  # The runs that this very process has claimed.


def remember_claims() -> None:
    """From now on, each forked child knows the claims of the children before it."""
    global _claims
    table = _Claim * _MOST_RUNS
    _claims = table.from_buffer(mmap.mmap(-1, ctypes.sizeof(table)))


def note_claim(catalog: Catalog, listing: Listing) -> None:
    """Call it before claiming, so that no death can leave a claim of this job's unknown to it.

    Raises:
        SupersededError: Another job has claimed the directory since an earlier child did.
    """
    run = _name(catalog)
    if (claim := next((x for x in _claims if x.run in (run, b"")), None)) is None:
        return
    if run not in _checked and 0 < claim.number < listing.last_claim:
        raise SupersededError(
            f"Another job has taken over {catalog.where()} since this one last started, so this "
            "one may no longer save there. Stop it, or give each job its own directory."
        )
    claim.run, claim.number = run, listing.last_claim + 1
    _checked.add(run)


def forget_claim(catalog: Catalog) -> None:
    """For a process that is not rank 0, as it may have been before."""
    run = _name(catalog)
    for claim in _claims:
        if claim.run == run:
            claim.number = 0


def _name(catalog: Catalog) -> bytes:
    return digest(catalog.where().encode(errors="replace")).encode()
