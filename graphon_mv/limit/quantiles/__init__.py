"""The limit with faint noise: each cell's law as quantiles, however narrow it is."""
