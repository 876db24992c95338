"""hpcpowerctl: a file per command, which parses, calls and prints."""
