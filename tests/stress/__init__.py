"""Drawn problems, judged by a solver that shares nothing with the package."""
