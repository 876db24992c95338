"""Forecasts of a GPU's power and utilisation."""
