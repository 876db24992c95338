"""Job power prediction and power budgets for Slurm clusters."""
