# HalfCheetah-v5 with SAC's classic settings, at one update per env step.
run: {env_steps: 1_000_000, defaults: plain}
env: {id: HalfCheetah-v5}
algo:
  name: sac
  hidden: [256, 256]
  batch_size: 256
  lr: 0.0003
  tau: 0.005
  gamma: 0.99
  n_step: 1
  average_rate: 1
  normalize_obs: false
  scale_rewards: false
  temperature: 1
actors: {count: 1, envs: 1}
replay: {warmup_rows: 10_000}
pacing: {samples_per_insert: 256}
eval: {every_env_steps: 5000}
