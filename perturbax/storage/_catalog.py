"""The durable directory: who may write, what is committed, and what can go.

Nothing here renames or locks, so an object store serves. A checkpoint exists once its sealed
record does. A `.pending` marker covers it while it is written and while it is removed, which
tells a crash from damage, and our files from the user's.
"""

import dataclasses
import re
import secrets
from collections.abc import Collection
from typing import Any

from etils import epath

from perturbax.errors import DamageError, SupersededError
from perturbax.storage import _orbax
from perturbax.storage._plain import Plain, list_plain
from perturbax.storage._seal import is_local, list_names, read_sealed, write_file
from perturbax.storage._validate import check_record

EPOCH = r"\d{6,}-[0-9a-f]{8}"
_NAME = re.compile(rf"({EPOCH})\.(\d+)\.(full|spare|patch)-(\d+)")


@dataclasses.dataclass(frozen=True, order=True)
class Name:
    """Names a checkpoint. Later ones sort later: by epoch, then by the writer's count of saves."""

    epoch: str
    serial: int
    kind: str  # A "spare" is a full checkpoint whose place under `full` was taken.
    step: int

    def __str__(self) -> str:
        return f"{self.epoch}.{self.serial}.{self.kind}-{self.step}"

    @classmethod
    def parse(cls, text: str) -> "Name | None":
        match = _NAME.fullmatch(text)
        return cls(match[1], int(match[2]), match[3], int(match[4])) if match else None


@dataclasses.dataclass(frozen=True)
class Commit:
    name: Name
    record: dict[str, Any]


Chain = list[Commit]  # A full checkpoint, then its patches.


@dataclasses.dataclass(frozen=True)
class History:
    chains: list[Chain]  # Newest first, without abandoned futures.
    plain: list[Plain]
    damage: list[str]


@dataclasses.dataclass(frozen=True)
class Catalog:
    root: epath.Path

    @property
    def log(self) -> epath.Path:
        return self.root / "commits"

    def folder(self, name: Name) -> epath.Path:
        if name.kind == "full":
            return self.root / "full" / str(name.step)
        return self.root / ("patches" if name.kind == "patch" else "spare") / str(name)

    def file(self, name: Name, suffix: str = "commit") -> epath.Path:
        return self.log / f"{name}.{suffix}"

    def names(self, suffix: str = "commit") -> list[Name]:
        stems = (n.removesuffix(f".{suffix}") for n in list_names(self.log) if n.endswith(suffix))
        return sorted(name for stem in stems if (name := Name.parse(stem)))

    def epochs(self) -> list[str]:
        """The writers that have left a trace, oldest first."""
        found = (re.match(rf"({EPOCH})\.", name) for name in list_names(self.log))
        return sorted({match[1] for match in found if match})

    def claim(self) -> str:
        """Become the writer. Of two that claim at once, the random suffix picks one."""
        self.log.mkdir(parents=True, exist_ok=True)
        last = max((int(epoch.split("-")[0]) for epoch in self.epochs()), default=0)
        epoch = f"{last + 1:06d}-{secrets.token_hex(4)}"
        write_file(self.log / f"{epoch}.writer", b"")
        return epoch

    def check_writer(self, epoch: str) -> None:
        if self.epochs()[-1:] != [epoch]:
            raise SupersededError(
                f"Another job has taken over or cleared {self.root}, so this one may no longer "
                "save there. Stop it, or give each job its own directory."
            )

    def read(self, name: Name) -> Commit:
        record = read_sealed(self.file(name))
        check_record(record, name.kind == "patch", name.step, self.file(name))
        return Commit(name, record)

    def plain(self) -> list[Plain]:
        """What plain Orbax wrote here before the run adopted perturbax, or after it left."""
        return self._plain(self._strays())

    def _plain(self, strays: list[tuple[epath.Path, Name | None]]) -> list[Plain]:
        foreign = {folder for folder, name in strays if name is None}
        among = list_plain(self.root / "full") if foreign else []
        return sorted(list_plain(self.root) + [each for each in among if each.folder in foreign])

    def history(self, skip: Collection[str] = ()) -> History:
        """What can be restored if the checkpoints named in `skip` cannot. It changes nothing."""
        names = self.names()
        pending = self.names("pending")
        commits, damage = {}, []
        for name in names:
            try:
                commits[name] = self.read(name)
            except DamageError as error:
                if name not in pending and self.file(name).exists():
                    damage.append(str(error))
        strays = self._strays()
        plain = self._plain(strays)
        for folder, name in strays:
            if name:
                damage.append(f"{self.file(name)} is missing")
            elif all(folder != each.folder for each in plain):
                damage.append(f"{folder} holds part of a checkpoint that has no record")
        known = {(name.epoch, name.serial) for name in names}
        live, limit = [], float("inf")
        for name, commit in sorted(commits.items(), reverse=True):
            if name.step > limit:
                continue
            limit = commit.record["follows"]
            if name.kind == "patch" and (name.epoch, commit.record["previous"]) not in known:
                damage.append(f"the record before {self.file(name)} is missing")
            if str(name) not in skip:
                live.append(commit)
        return History(_link(live[::-1])[::-1], plain, damage)

    def _strays(self) -> list[tuple[epath.Path, Name | None]]:
        """Checkpoints that have no record, each with its name if we wrote it."""
        steps = [n for n in list_names(self.root / "full") if re.fullmatch(r"0|[1-9][0-9]*", n)]
        others = [n for part in ("patches", "spare") for n in list_names(self.root / part)]
        folders = [self.root / "full" / step for step in steps]
        folders += [self.folder(name) for text in others if (name := Name.parse(text))]
        # Listed after the folders, so that what a live writer is working on is never a stray.
        owned = {
            self.folder(n) for n in self.names("pending") + self.names() + self.names("pending")
        }
        return [
            (folder, Name.parse(folder.name) or Name.parse(_orbax.read_label(folder)))
            for folder in folders
            if folder not in owned and _orbax.holds_checkpoint(folder)
        ]

    def remove(self, name: Name, *, data: bool = True) -> None:
        write_file(self.file(name, "pending"), b"")
        self.file(name).unlink(missing_ok=True)
        folder = self.folder(name)
        if data:
            _orbax.remove_checkpoint(folder)
            if is_local(folder) and folder.exists() and not list_names(folder):
                folder.rmdir()
        self.file(name, "pending").unlink(missing_ok=True)

    def sweep(self, epoch: str) -> None:
        """Remove what failed writes left, so that a job that keeps crashing fills no disk."""
        committed = self.names()
        in_use = {self.folder(name) for name in committed}
        for name in set(self.names("pending")) - set(committed):
            if name.epoch <= epoch:
                self.remove(name, data=self.folder(name) not in in_use)

    def tidy(self, last: Name, keep: int) -> None:
        """Remove all but `keep` chains, once `last` is committed.

        What comes after `last` stays: other ranks may have started on the next patch.
        """
        epoch = last.epoch
        kept = {commit.name for chain in self.history().chains[:keep] for commit in chain}
        in_use = {self.folder(name) for name in kept}
        self.check_writer(epoch)
        strays = (name for folder, name in self._strays() if name and self.folder(name) == folder)
        for name in sorted({*self.names(), *self.names("pending"), *strays} - kept, reverse=True):
            if name < last:
                self.remove(name, data=self.folder(name) not in in_use)
        for text in list_names(self.log):
            match = re.fullmatch(rf"({EPOCH})\.(writer|.*\.(pending|rank\d+))", text)
            if match and match[1] < epoch:
                (self.log / text).unlink(missing_ok=True)


def _link(commits: list[Commit]) -> list[Chain]:
    """Sort commits, oldest first, into chains. A patch counts only after the one it builds on."""
    chains: list[Chain] = []
    for commit in commits:
        if commit.name.kind != "patch":
            chains.append([commit])
        elif chains and _builds_on(commit, chains[-1][-1].name):
            chains[-1].append(commit)
    return chains


def _builds_on(patch: Commit, name: Name) -> bool:
    return (patch.name.epoch, patch.record["previous"]) == (name.epoch, name.serial)
