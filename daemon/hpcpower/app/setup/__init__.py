"""hpcpowerctl setup: what a site needs, as steps that are shown first and can be undone."""
