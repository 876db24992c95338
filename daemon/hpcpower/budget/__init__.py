"""Reservations, the guard band, caps and placement."""
