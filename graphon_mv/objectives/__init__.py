"""Objectives R, their values and their derivatives DR."""
