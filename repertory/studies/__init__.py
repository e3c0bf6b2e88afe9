"""Many runs at once: finding them, grouping their seeds, comparing them, and sweeps."""
