"""Wires each role together from the plan, and runs its steps in turns."""
