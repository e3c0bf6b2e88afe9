# Pendulum-v1 with SAC, at its default settings.
run: {env_steps: 60_000}
env: {id: Pendulum-v1}
algo: {name: sac}
