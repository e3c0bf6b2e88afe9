# Hopper-v5 with SAC, at its default settings.
run: {env_steps: 2_000_000}
env: {id: Hopper-v5}
algo: {name: sac}
