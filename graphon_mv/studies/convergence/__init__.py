"""The gap between the finite system and a limit as n grows, and the verdict on it."""
