"""A plain solver of the limit by finite volumes. It imports nothing of graphon_mv."""
