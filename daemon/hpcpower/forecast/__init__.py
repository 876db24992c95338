"""Forecasts of running jobs, the system, GPUs and node load."""
