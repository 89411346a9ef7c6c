"""Extremal problems: the best block model that a search finds, under constraints."""
