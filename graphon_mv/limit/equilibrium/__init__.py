"""States at rest."""
