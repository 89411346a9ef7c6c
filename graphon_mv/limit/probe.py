"""The probe for entrywise terms that a user's function hides."""

from graphon_mv.graphons.cells import Cells
from graphon_mv.problem import Problem


def refuse_hidden_entrywise_terms(problem: Problem, cells: Cells | None = None) -> None:
    """Refuse a problem whose limit is not the one that the engines would compute."""
