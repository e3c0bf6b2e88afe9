# MountainCarContinuous-v0 with DDPG: Ornstein-Uhlenbeck noise that blends into the policy.
run: {env_steps: 300_000, defaults: plain}
env: {id: MountainCarContinuous-v0}
algo: {name: ddpg, activation: elu, initializer: xavier, n_step: 5, critic_layer_norm: false}
exploration: {kind: ou, scale: 0.3, ou_theta: 0.15, blend_env_steps: 200_000, random_warmup: false}
actors: {count: 1}
replay: {warmup_rows: 20_000}
