format: 1
run:
  dir: d3pg
  seed: 0
  env_steps: 512
  time_limit_s: null
  stop_return: null
  resume: false
  init_from: null
  inline: true
env:
  id: tests.compatibility.envs:Follow
  kwargs: {}
  wrappers: []
  frame_stack: 1
  max_episode_steps: null
algo:
  name: d3pg
  gamma: 0.99
  n_step: 5
  segments: false
  standardize_rewards: false
  batch_size: 16
  hidden: [8]
  activation: relu
  initializer: fan_in
  layer_norm: false
  policy: null
  optimizer: adam
  optimizer_kwargs: {}
  lr: 0.01
  max_grad_norm: 40.0
  loss: mse
  tau: 0.02
  target_period: 1
  average_rate: 0.2
  normalize_obs: true
  scale_rewards: true
  beta: 0.4
  beta_updates: 100000
  critic_hidden: null
  critic_layer_norm: false
  critic_lr: null
  critic: null
  saturation_penalty: 0.001
  atoms: 0
  v_min: null
  v_max: null
exploration:
  kind: gaussian
  scale: 0.3
  final_scale: null
  decay_env_steps: 50000
  scale_range: null
  ou_theta: 0.15
  blend_env_steps: null
  random_warmup: true
actors:
  cpus: 1.0
  gpus: 0.0
  memory_gb: 0.0
  labels: {}
  count: 2
  min_count: 1
  max_count: 8
  envs: 2
  step_timeout_s: 60.0
replay:
  shards: 1
  addresses: []
  capacity: 2048
  warmup_rows: 64
  prioritized: true
  alpha: 0.5
  save: null
  cpus: 0.0
  gpus: 0.0
  memory_gb: 0.0
  labels: {}
learner:
  cpus: 1.0
  gpus: 1.0
  memory_gb: 0.0
  labels: {}
  device: auto
  threads: 1
  graphs: true
  publish_every_s: 0.15
pacing:
  samples_per_insert: [4.0]
eval:
  episodes: 2
  envs: 10
  every_env_steps: 128
  max_episode_steps: 10000
  video_every_s: null
  video_steps: 1000
  cpus: 0.0
  gpus: 0.0
  memory_gb: 0.0
  labels: {}
checkpoint:
  every_s: 30.0
  replay_every_s: 300.0
  keep: 3
  mirror: mirror
cluster:
  address: null
  files: []
  placement_timeout_s: 90.0
  replacement_timeout_s: 1800.0
  startup_timeout_s: 300.0
  ping_timeout_s: 10.0
  max_failures: 5
  tls_certificate: null
  tls_key: null
metrics:
  port: null
  host: null
