"""Where roles run: in Ray actors, or in the driver's own process."""
