"""Wall rules, noise, compiled loops, the clock and progress."""
