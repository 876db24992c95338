"""Measures the power of a compute node and of the jobs on it."""

__version__ = "0.1.0"
