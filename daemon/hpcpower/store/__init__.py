"""Tables, migrations and model files."""
