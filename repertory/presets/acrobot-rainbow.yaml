# Acrobot-v1 with Rainbow, at its default settings.
run: {env_steps: 300_000, defaults: plain}
env: {id: Acrobot-v1}
algo: {name: rainbow}
