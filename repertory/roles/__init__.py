"""What runs in a worker: each role is built from the plan, and works in short turns."""
