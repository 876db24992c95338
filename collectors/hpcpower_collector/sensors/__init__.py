"""One reader for each source of power figures."""
