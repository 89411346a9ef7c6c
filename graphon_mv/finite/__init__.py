"""The finite system: projected noisy SGD on an n×n matrix."""
