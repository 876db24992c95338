"""Use cases, the same for an RPC and for --state-dir. The only caller of adapters."""
