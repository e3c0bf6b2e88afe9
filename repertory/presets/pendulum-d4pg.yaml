# Pendulum-v1 with D4PG, at its default settings.
run: {env_steps: 100_000}
env: {id: Pendulum-v1}
algo: {name: d4pg}
