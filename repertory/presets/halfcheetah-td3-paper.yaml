# HalfCheetah-v5 with the settings of TD3's paper, at one update per env step.
run: {env_steps: 1_000_000, defaults: plain}
env: {id: HalfCheetah-v5}
algo:
  name: td3
  hidden: [400, 300]
  batch_size: 100
  lr: 0.001
  tau: 0.005
  gamma: 0.99
  n_step: 1
  average_rate: 1
  normalize_obs: false
  scale_rewards: false
  saturation_penalty: 0
exploration: {scale: 0.1}
actors: {count: 1, envs: 1}
replay: {warmup_rows: 10_000}
pacing: {samples_per_insert: 100}
eval: {every_env_steps: 5000}
