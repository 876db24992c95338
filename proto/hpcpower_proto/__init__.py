"""The gRPC API that the daemon, the collectors and the plugins share."""
