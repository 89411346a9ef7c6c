"""The ``graphon-mv`` command."""
