"""Datasets, provenance and files."""
