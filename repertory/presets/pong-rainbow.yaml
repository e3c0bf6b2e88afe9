# Pong with Rainbow and the DQN paper's network, for a GPU. On a CPU, use `--env ALE/Pong-v5` alone.
run: {env_steps: 5_000_000, defaults: plain}
env:
  id: ALE/Pong-v5
  kwargs: {frameskip: 1}
  wrappers: [gymnasium.wrappers:AtariPreprocessing]
  frame_stack: 4
algo:
  name: rainbow
  hidden: [512]
  batch_size: 32
  lr: 0.0001
  optimizer_kwargs: {eps: 0.00015}
  target_period: 2000
  v_min: -10
  v_max: 10
actors: {count: 2, envs: 4}
replay: {capacity: 500_000, warmup_rows: 20_000}
pacing: {samples_per_insert: [4, 8]}
eval: {episodes: 4, max_episode_steps: 27_000}
