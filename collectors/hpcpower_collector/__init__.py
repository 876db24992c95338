"""Measures the power of a compute node and of the jobs on it."""
