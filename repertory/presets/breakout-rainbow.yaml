# MinAtar's Breakout with Rainbow.
run: {env_steps: 2_000_000, defaults: plain}
env: {id: MinAtar/Breakout-v1}
algo:
  name: rainbow
  hidden: [128]
  batch_size: 64
  lr: 0.0005
  target_period: 100
  average_rate: 0.05
actors: {count: 1, envs: 16}
replay: {capacity: 200_000}
pacing: {samples_per_insert: [8, 32]}
eval: {episodes: 50}
