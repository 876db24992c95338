"""Other systems that measure the nodes."""
