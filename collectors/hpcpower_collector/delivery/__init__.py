"""Getting samples to the daemon."""
