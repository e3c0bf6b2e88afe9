# Hopper-v5 with SAC.
run: {env_steps: 2_000_000, defaults: plain}
env: {id: Hopper-v5}
algo: {name: sac}
actors: {count: 1, envs: 16}
eval: {episodes: 5}
