"""History through the engine, on a virtual clock."""
