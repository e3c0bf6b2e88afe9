"""What a run shows of itself: its progress, the terminal display and Prometheus metrics."""
