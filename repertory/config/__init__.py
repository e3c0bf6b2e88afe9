"""The config: its schema, its files, and the order in which settings apply."""
