"""The check that a user's function has a graphon limit."""
