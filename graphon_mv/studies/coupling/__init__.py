"""The finite system and its limits on one Brownian path."""
