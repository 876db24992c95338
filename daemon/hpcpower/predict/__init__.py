"""Submit-time features and models."""
