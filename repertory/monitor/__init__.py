"""What a run shows of itself: a frozen status, and the sinks that read it."""
