"""Which jobs are on the node, and what they use."""
