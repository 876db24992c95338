"""Forecasts of each node's load."""
