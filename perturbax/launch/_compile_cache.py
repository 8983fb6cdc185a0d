"""A folder for JAX's persistent cache, so that a new child need not compile again.

JAX lets only rank 0 write entries, and a job can hang if some ranks find an entry that others must
compile. So the folder is in the user's home, which a cluster's hosts mostly share, and it is used
only if every rank sees the same entries there, which on NFS can take a minute.
"""

import contextlib
import hashlib
import os
import secrets
import shutil
import time
from pathlib import Path

import jax

from perturbax.launch._schedulers import Seat

_STALE_SECONDS = 30 * 24 * 3600


class CompileCache:
    """Process 0 makes the folder, before it lets the others in. The last to leave deletes it."""

    def __init__(self, seat: Seat | None, home: str | None) -> None:
        """`home` stands in for the user's folder of caches."""
        self.is_wanted = jax.config.jax_enable_compilation_cache and not (  # type: ignore
            jax.config.jax_compilation_cache_dir  # type: ignore
        )
        job = f"{seat.job} {seat.address}".encode() if seat else secrets.token_bytes()
        home = home or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self.folder = Path(home, "perturbax", hashlib.sha256(job).hexdigest()[:16]).absolute()
        if self.is_wanted and (seat is None or seat.rank == 0):
            with contextlib.suppress(OSError):  # Then the job goes without, and is told.
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
                self.folder.touch()
                self._delete_stale()

    def contents(self) -> str:
        """A digest of the entries' names and sizes, or "" if the folder is not to be used.

        Entries are programs, so a folder that another user could write to does not count.
        """
        try:
            found = self.folder.stat()
            if not self.is_wanted or found.st_uid != os.getuid() or found.st_mode & 0o022:
                return ""
            entries = sorted((x.name, x.stat().st_size) for x in self.folder.iterdir())
        except OSError:
            return ""
        return hashlib.sha256(repr(entries).encode()).hexdigest()

    def use(self) -> None:
        if self.is_wanted:
            jax.config.update("jax_compilation_cache_dir", str(self.folder))
            if jax.config.jax_persistent_cache_min_compile_time_secs == 1:  # type: ignore
                # That is JAX's default, but a restart is many small programs.
                jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

    def delete(self) -> None:
        if self.is_wanted:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _delete_stale(self) -> None:
        """Those of jobs that were killed."""
        for other in self.folder.parent.glob("[0-9a-f]" * len(self.folder.name)):
            if time.time() - other.stat().st_mtime > _STALE_SECONDS:
                shutil.rmtree(other, ignore_errors=True)
