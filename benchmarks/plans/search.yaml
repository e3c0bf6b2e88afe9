# Short runs, to discard variants: each takes one default away. They are inline, so two fit on two
# cores, at about the ratio of updates to env steps that a run on Ray settles on.
seconds: 150
seeds: [0, 1]
episodes: 10
jobs: 2
arguments: --inline --actors 1 --set actors.envs=32 --set pacing.samples_per_insert=32
tasks:
  HalfCheetah-v5: {reference: 11321}
  Walker2d-v5: {reference: 4537}
  Ant-v5: {reference: 5732}
variants:
  defaults: ""
  scalar-critic: --set algo.atoms=0
  uniform-draws: --set replay.recent_rows=0
  one-critic: --set algo.critics=1
  dense-scaling: --set algo.sparse_obs=false
  steady-rate: --set algo.final_lr=null
  held-noise: --set exploration.hold_steps=16
  residual: --set algo.critic_residual=true
