"""Many independent tasks: executors, checkpoints and sweeps."""
