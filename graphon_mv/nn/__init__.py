"""Noisy SGD on wide deep networks, and its limit as the widths grow."""
