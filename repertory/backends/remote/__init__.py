"""Actors and evaluators outside Ray, which dial in to a run: see protos/gateway.proto.

`gateway` and `roster` are the run's side, `connection` and `outbox` the caller's.
"""
