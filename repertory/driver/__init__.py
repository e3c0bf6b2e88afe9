"""The driver: it decides what each role does next, heals the run, and saves it."""
