"""Actors: environments, exploration, n-step transitions, rollouts and evaluation."""
