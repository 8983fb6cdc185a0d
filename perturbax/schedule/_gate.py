"""Whether a call of the loop must meet the other ranks. Most need not, and touch nothing else.

Ranks that call alike are at the same `Position`, whatever the steps' numbers and however long a
step takes. To meet at a time that only one of them knows, they are summoned: each says where it
is, holds its loop until all have, and they meet at the first position that none has reached.
"""

from perturbax.schedule._run import Bounds, Refuse, Reply

Position = tuple[int, int]  # How often the step has changed, and the calls of `save` since.


class Gate:
    """The loop's thread counts calls here. Other threads set `bounds`, and the summonses."""

    def __init__(self) -> None:
        self.step = -1  # Of the last call,
        self.position: Position = (0, 0)  # and where that was.
        self.done: Position = (0, 0)  # Of the last call that is over.
        self.met: Position = (0, 0)  # Of the last call that met.
        self.bounds = Bounds()
        # Whether the last save repeats a step. Others may have missed it and hold another state
        # for that step, so a job does not end with it.
        self.is_doubtful = self._was_doubtful = False
        self._summoned: list[Position] = []

    def count(self, step: int, *, is_save: bool) -> None:
        """Note a call. Asking whether to save a step, however often, does not count as saving."""
        changes, saves = self.position
        if step != self.step:
            changes, saves = changes + 1, 0
        self.position, self.step = (changes, saves + is_save), step

    def must_meet(self, *, is_save: bool) -> bool:
        """Whether the call that was just counted must, if nothing in its arguments says so."""
        first, end, _ = self.bounds
        if not first <= self.step < end:
            return True
        position = self.position if is_save else (self.position[0], 1)
        return bool(self._summoned) and min(self._summoned) <= position

    def meet(self) -> None:
        """Note that the call meets."""
        self.met = self.position

    def offer(self, previous: int, saved: int | None) -> None:
        """Note that a save meets, given the steps of the call before and of the last save."""
        self._was_doubtful = self.is_doubtful
        self.is_doubtful |= self.step <= max(previous, saved or 0)
        self.meet()

    def hear(self, reply: Reply) -> bool:
        """Note the reply to that save. Returns whether this very state was refused."""
        is_refused = reply.verdict is None
        if is_refused:
            self.is_doubtful = self._was_doubtful
        elif not isinstance(reply.verdict, Refuse):  # All ranks have made the call.
            self.is_doubtful = False
        return is_refused

    def forget_summons(self, met: Position) -> None:
        """Once a meeting is over. Until then, an interrupt may yet keep the call from it."""
        for position in [x for x in self._summoned if x <= met]:
            self._summoned.remove(position)

    def summon_at_once(self) -> None:
        """For a job of one rank."""
        self._summoned.append((0, 0))

    def summon(self, furthest: Position) -> None:
        """Meet at the first call beyond that of the rank which has got `furthest`."""
        changes, saves = furthest
        self._summoned.append((changes, max(saves, 1) + 1))
