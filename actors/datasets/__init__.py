"""Minari data sets: reading them as transitions for the replay buffer, and recording them."""
