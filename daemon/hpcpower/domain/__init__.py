"""Jobs, predictions, hardware and units, free of I/O."""
