"""hpcpowerd: its processes, gRPC servicers and authentication."""
