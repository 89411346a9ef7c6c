"""Comparisons, rates and sweeps, on Datasets."""
