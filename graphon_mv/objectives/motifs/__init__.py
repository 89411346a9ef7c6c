"""Homomorphism densities, and the contraction plans that compute them."""
