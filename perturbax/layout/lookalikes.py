"""Find, by their shapes, hand-written moments that no tie between leaves of one shape can hold."""

import collections
import functools
import itertools
import math
from collections.abc import Collection, Mapping

Shape = tuple[int, ...]
Keys = tuple[str, ...]


class Lookalikes:
    """The float leaves outside Optax's types, by their index in the flattened state."""

    def __init__(self, leaves: Mapping[int, tuple[Keys, Shape]], named: Collection[int]) -> None:
        """`named` are those whose paths hint that they are an optimizer's."""
        self._leaves, self._named = leaves, named
        self._by_ending = collections.defaultdict(lambda: collections.defaultdict(list))
        for i, (keys, shape) in leaves.items():
            for n in range(len(keys) + 1):
                self._by_ending[keys[n:]][shape].append(i)
        self._by_shape: dict[Shape, list[int]] = self._by_ending[()]
        counts = {x: sum(map(len, shapes.values())) for x, shapes in self._by_ending.items()}
        self._endings = {  # The longest ending that each leaf's path shares with another's.
            i: next((keys[n:] for n in range(len(keys)) if counts[keys[n:]] > 1), ())
            for i, (keys, _) in leaves.items()
        }

    def reduced(self, suspects: Collection[int]) -> list[list[int]]:
        """Sets of second moments per row, column or leaf, with the leaves that they may divide.

        Those come in twos at least: a parameter and its first moment. A bias has such a shape too,
        so it takes a further sign: the paths, or that the state has two of every matrix.
        """
        twos = functools.cache(self._twos)

        def larger(i: int, ending: Keys) -> list[Shape]:
            own = self._leaves[i][1]
            return [shape for shape in twos(ending).get(_long(own), ()) if _reduces(own, shape)]

        by_path = {i: larger(i, self._endings[i]) for i in suspects if self._endings[i]}
        # An ending such as "weight", which unlike layers share, is no sign by itself.
        common = {x[n:] for x in self._endings.values() for n in range(1, len(x))}
        if all(self._endings[i] in common for i, shapes in by_path.items() if shapes):
            by_path = {}
        counts = {shape: len(some) for shape, some in self._by_shape.items()}
        is_doubled = all(n % 2 == 0 for shape, n in counts.items() if len(_long(shape)) > 1)
        sets = collections.defaultdict(list)
        for i in suspects:
            own, ending, shapes = self._leaves[i][1], self._endings[i], by_path.get(i, [])
            if not shapes and _long(own) and (i in self._named or is_doubled):
                ending, shapes = (), larger(i, ())
                if i not in self._named:
                    shapes = [
                        x for x in shapes if counts[x] == 2 * counts[own] or len(x) == len(own)
                    ]
            for shape in shapes:
                sets[ending, shape].append(i)
        return [self._by_ending[ending][shape] + some for (ending, shape), some in sets.items()]

    def stacked(self, suspects: Collection[int]) -> dict[int, int]:
        """Leaves that may hold several moments, and how many values of one lie in a row in each."""
        found, joined = {}, {}
        total = sum(math.prod(shape) for _, shape in self._leaves.values() if shape)
        for i in suspects:
            own, ending = self._leaves[i][1], self._endings[i]
            mirrors = self._by_ending[() if i in self._named else ending]
            is_flat = 3 * math.prod(own) == 2 * total  # It may hold those of all parameters.
            for axis, n in enumerate(own):
                rest, run = own[:axis] + own[axis + 1 :], math.prod(own[axis + 1 :])
                half = (*own[:axis], n / 2, *own[axis + 1 :])
                if n in (2, 3) and rest and (rest in self._by_shape or is_flat):
                    found[i] = run
                elif (is_flat and not rest) or ((ending or i in self._named) and half in mirrors):
                    joined[i] = math.gcd(joined.get(i, 0), n // 2 * run)
        # Layers double in width too, but those do not make up exactly two thirds of a state.
        size = sum(math.prod(self._leaves[i][1]) for i in {*joined, *found})
        return (joined if 3 * size == 2 * total else {}) | found

    def _twos(self, ending: Keys) -> dict[Shape, list[Shape]]:
        """The shapes that several leaves with this ending have, by each choice of their axes."""
        found = collections.defaultdict(list)
        for shape, some in self._by_ending[ending].items():
            axes = _long(shape)
            choices = (itertools.combinations(axes, n) for n in range(len(axes) + 1))
            for kept in set(itertools.chain(*choices)) if len(some) > 1 else ():
                found[kept].append(shape)
        return found


def _long(shape: Shape) -> Shape:
    return tuple(n for n in shape if n > 1)


def _reduces(small: Shape, large: Shape) -> bool:
    """Whether a mean over some axes of `large` has the shape `small`, with those axes or not."""
    if (math.prod(small), len(small)) >= (math.prod(large), len(large)):
        return False
    if len(small) == len(large):
        return all(a in (1, b) for a, b in zip(small, large, strict=True))
    axes = iter(large)
    return all(n in axes for n in _long(small))
