"""The limit by the Fokker-Planck equation of each cell."""
