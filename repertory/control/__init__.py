"""The control service, which takes commands for a live run over gRPC, and its client."""
