"""How much more host memory this process can take before the kernel kills something."""

import collections
import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

# By the type of a cgroup's file system: the files of its limit and its use, and a prefix of keys.
_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_CACHES = "active_file", "inactive_file", "slab_reclaimable"
Need = tuple[str, dict[str, int], int]  # A rank's host, its `free_memory`, and the bytes it wants.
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
            cached = sum(int(stats.get(prefix + key, 0)) for key in _CACHES)
            found[f"the cgroup {folder.name} (inode {folder.stat().st_ino})"] = left + cached
    return found


def describe_lack(needs: Iterable[Need]) -> str | None:
    """Where they do not fit, if anywhere. Those on one host, or in one cgroup, add up."""
    needed, free = collections.Counter(), {}
    for host, limits, size in needs:
        for name, left in limits.items():
            needed[host, name] += size
            free[host, name] = min(left, free.get((host, name), left))
    for (host, name), size in needed.items():
        if size > (left := max(free[host, name], 0)):
            room = f"where {name} has room for {left / 1e6:,.0f} MB"
            return f"needs {size / 1e6:,.0f} MB more on host {host}, {room}"
    return None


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
