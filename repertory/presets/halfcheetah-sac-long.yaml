# HalfCheetah-v5 with SAC, for a high return after twenty minutes on two cores.
run: {env_steps: 10_000_000, defaults: plain}
env: {id: HalfCheetah-v5}
algo: {name: sac, critic_hidden: [256, 256], batch_size: 128, n_step: 1, tau: 0.01}
actors: {count: 1, envs: 32}
replay: {capacity: 400_000, warmup_rows: 10_000}
eval: {episodes: 5, every_env_steps: 100_000}
learner: {publish_every_s: 0.5}
