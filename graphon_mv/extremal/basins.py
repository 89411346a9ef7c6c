"""The search among local optima: each start is improved by moves until none helps."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from graphon_mv.extremal import moves
from graphon_mv.extremal.block_model import BlockModel
from graphon_mv.extremal.conditions import Point, margin
from graphon_mv.extremal.local import descend
from graphon_mv.extremal.program import Program


class Outcome(NamedTuple):
    """Where a start ended, and whether only the limit on blocks or on work stopped it there."""

    point: Point
    still_improving: bool


class Search:
    """Improves models of up to ``most`` blocks, and remembers where each local optimum led.

    The starts share the ``work``, the best first. One that holds the record may take three times
    as much.
    """

    def __init__(self, program: Program, most: int, work: float, rng: np.random.Generator) -> None:
        self._program, self._most, self._work, self._rng = program, most, work, rng
        self._known: list[tuple[Point, Outcome]] = []

    def run(self, starts: list[BlockModel]) -> list[Outcome]:
        """The outcome of each start that met the constraints: the lowest, then simplest, first."""
        points = [descend(self._program, model, rounds=5) for model in starts]
        points = sorted((p for p in points if p.merit < np.inf), key=lambda point: point.merit)
        begun, outcomes, record = self._program.evaluator.work, [], np.inf
        for point in points:
            outcomes.append(self._improve(point, record, begun))
            record = min(record, outcomes[-1].point.merit)

        def rank(outcome: Outcome) -> tuple[float, tuple[int, int]]:
            point = outcome.point
            return max(point.merit, record + margin(record)), point.model.complexity()

        return sorted(outcomes, key=rank)

    def _improve(self, point: Point, record: float, begun: float) -> Outcome:
        path: list[Point] = []
        while (outcome := self._recall(point)) is None:
            spent, slack = self._program.evaluator.work - begun, margin(point.merit)
            is_record = point.merit < record - slack
            has_gained = bool(path) and point.merit < path[-1].merit - slack
            path.append(point)
            if (has_gained and spent > 3 * self._work) if is_record else spent > self._work:
                outcome = Outcome(point, is_record or self._is_open(point))
                break
            better, needs_more_blocks = self._better(point)
            if better is None:
                outcome = Outcome(point, needs_more_blocks)
                break
            point = better
        self._known += [(each, outcome) for each in path]
        return outcome

    def _equals(self, point: Point) -> list[tuple[Point, Outcome]]:
        slack = margin(point.merit)
        return [known for known in self._known if abs(known[0].merit - point.merit) <= slack]

    def _recall(self, point: Point) -> Outcome | None:
        """Where an equal optimum led. One that is simpler than any before is explored afresh."""
        complexity = point.model.complexity()
        return next(
            (end for p, end in self._equals(point) if p.model.complexity() <= complexity), None
        )

    def _is_open(self, point: Point) -> bool:
        return any(outcome.still_improving for _, outcome in self._equals(point))

    def _better(self, point: Point) -> tuple[Point | None, bool]:
        """The first neighbour that is lower, or as low and simpler; and whether one was too big."""
        program, slack, needs_more_blocks = self._program, margin(point.merit), False
        if program.has_equal_blocks:
            return None, False
        for model in chain(moves.simpler(point), moves.richer(program, point, self._rng)):
            found = descend(program, model, point)
            is_simpler = found.model.complexity() < point.model.complexity()
            if found.merit < point.merit + (slack / 2 if is_simpler else -slack):
                if found.model.size <= self._most:
                    return found, False
                needs_more_blocks = True
        return None, needs_more_blocks
