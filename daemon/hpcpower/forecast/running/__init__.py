"""Forecasts of each running job, a few steps ahead."""
