"""Training, calibration and metrics that the models share."""
