"""Forecasts of the whole machine, or of one power domain."""
