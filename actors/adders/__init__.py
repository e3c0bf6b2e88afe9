"""Adders turn an actor's steps into rows for replay."""
