"""Clients of the replay shards: links to them, and the writer and readers built on links."""
