"""The limit by interacting particles."""
