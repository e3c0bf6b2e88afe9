# The actor-critics with a deterministic policy, for a short time. The references are those of
# `mujoco`.
seconds: 150
tasks:
  HalfCheetah-v5: {reference: 11321}
  Hopper-v5: {reference: 2786}
  Ant-v5: {reference: 5732}
variants:
  td3: --algo td3
  ddpg: --algo ddpg
  d3pg: --algo d3pg
  d4pg: --algo d4pg
