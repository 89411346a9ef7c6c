"""Engines for the limit Γ."""
