"""Slurm, through its command-line programs, whose text output has outlasted every JSON schema."""
