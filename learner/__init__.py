"""The learner: algorithms, networks, losses and the update step."""
