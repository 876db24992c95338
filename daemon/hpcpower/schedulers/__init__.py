"""Batch schedulers behind one Protocol."""
