"""Exploration: noise processes, and how they change a policy's actions."""
