"""Power limits that are lowered for a lease and always put back."""
