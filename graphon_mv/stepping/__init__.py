"""Wall rules, noise, compiled kernels, the clock and progress."""
