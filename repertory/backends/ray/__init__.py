"""The Ray backend. No other package imports Ray."""
