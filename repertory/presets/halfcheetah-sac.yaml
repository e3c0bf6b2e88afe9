# HalfCheetah-v5 with SAC, for the shortest time to a good return.
run: {env_steps: 3_000_000, defaults: plain}
env: {id: HalfCheetah-v5}
algo:
  name: sac
  hidden: [64, 64]
  critic_hidden: [128, 128]
  batch_size: 128
  n_step: 1
  lr: 0.002
  # A short horizon and wide early exploration learn to run sooner.
  # halfcheetah-sac-long ends higher.
  gamma: 0.97
  temperature: 0.2
exploration: {restart_updates: 8000}
actors: {count: 1, envs: 32}
replay: {warmup_rows: 5_000}
eval: {episodes: 5}
