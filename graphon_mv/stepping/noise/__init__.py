"""Sources of noise: independent draws, a shifted lattice, or a given Brownian path."""
