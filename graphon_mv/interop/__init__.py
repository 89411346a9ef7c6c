"""Reflecting walls for the torch ecosystem."""
