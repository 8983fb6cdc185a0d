"""Keeping the pauses of automatic saves within their share of the wall time."""

import dataclasses

# At most so many usual pauses can be put by, or be owed. More than that is a stall that saving did
# not cause, and to make up for it would leave the run unprotected.
_MOST_PAUSES = 4


@dataclasses.dataclass
class Budget:
    """Time earns credit, and pauses spend it. Only a save moves `opens`, so one always comes."""

    share: float
    opens: float = 0.0  # From when the next save can be afforded.
    _credit: float = 0.0

    def note(self, elapsed: float, paused: float, usual: float) -> None:
        """Take in a span of time and its pauses. `usual` is the pause of one save."""
        most = _MOST_PAUSES * usual
        self._credit = min(max(self._credit + self.share * elapsed - paused, -most), most)

    def spend(self, now: float, usual: float) -> None:
        """Note that a save begins. Its true pause comes with the next span."""
        self.opens = now + (usual - self._credit) / self.share
