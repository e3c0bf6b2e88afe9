"""Commands for a live run, over gRPC."""
