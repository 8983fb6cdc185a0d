"""How much more host memory this process can take before the kernel kills something."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

# By the type of a cgroup's file system: the files of its limit and its use, and a prefix of keys.
_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_PROC = Path("/proc/self")


def free_memory() -> dict[str, int]:
    """The bytes left under each limit, by a name that the processes which share it agree on.

    Cached files count as free, and those in a tmpfs do not. Only Linux has limits: other systems
    make swap space as they need it.
    """
    if not psutil.LINUX:
        return {}
    found = {"its memory": psutil.virtual_memory().available + psutil.swap_memory().free}
    for kind, folder in _cgroups(_PROC):
        limit, usage, prefix = _FILES[kind]
        with contextlib.suppress(OSError, ValueError):  # It has no limit.
            left = int((folder / limit).read_text()) - int((folder / usage).read_text())
            stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            cached = sum(int(stats.get(f"{prefix}{x}active_file", 0)) for x in ("", "in"))
            found[f"the cgroup {folder.name} (inode {folder.stat().st_ino})"] = left + cached
    return found


@functools.cache
def is_in_memory(path: Path) -> bool:
    """Whether files there take up memory, as in /dev/shm."""
    real = Path(os.path.realpath(path))
    above = [x for x in psutil.disk_partitions(all=True) if real.is_relative_to(x.mountpoint)]
    mounts = sorted(above, key=lambda mount: len(mount.mountpoint))
    return bool(mounts) and mounts[-1].fstype in ("tmpfs", "ramfs")


def _cgroups(proc: Path) -> Iterator[tuple[str, Path]]:
    """The folders of this process's memory cgroup and of those above it, as far as they show."""
    try:
        lines, mounts = ((proc / name).read_text().splitlines() for name in ("cgroup", "mountinfo"))
    except OSError:
        return
    paths = {}
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for mount in mounts:
        (_, _, _, root, top, *_), (kind, *_, options) = map(str.split, mount.split(" - ", 1))
        has_memory = kind == "cgroup2" or "memory" in options.split(",")
        if kind in paths and has_memory and paths[kind].is_relative_to(root):
            own = paths[kind].relative_to(root)
            yield from ((kind, Path(top) / folder) for folder in (own, *own.parents))
