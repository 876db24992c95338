"""Version 1 of the API. Fields are added, never renumbered."""
