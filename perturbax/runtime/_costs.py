"""What saving costs this rank, by its last few measurements."""

import statistics
from collections.abc import Mapping

# How many of each are remembered. Seconds are under "pause" and each level's name.
_MEMORY = {"pause": 5, "patch": 3, "snapshot": 3, "patch/bytes": 3}
_COLD = {
    "pause",
    "patch",
}  # A process's first of these sets things up, and says little of the rest.


class Costs:
    """Each key is added to by one thread only, and any may read."""

    def __init__(self) -> None:
        self._samples: dict[str, tuple[float, ...]] = {}
        self._cold = set(_COLD)

    def add(self, key: str, value: float) -> None:
        if key in self._cold:
            self._cold.remove(key)
        else:
            self._samples[key] = (*self._samples.get(key, ()), value)[-_MEMORY.get(key, 1) :]

    def get(self, key: str, default: float) -> float:
        samples = self._samples.get(key)
        return statistics.median_low(samples) if samples else default

    def all(self) -> dict[str, float]:
        """To three digits."""
        return {key: float(f"{self.get(key, 0.0):.3g}") for key in self._samples.copy()}

    def inherit(self, costs: Mapping[str, float]) -> None:
        """Start from what an earlier job of the run measured."""
        self._samples = {key: (value,) for key, value in costs.items()} | self._samples

    def forget(self, *keys: str) -> None:
        for key in keys:
            self._samples.pop(key, None)
