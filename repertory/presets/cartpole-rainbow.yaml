# CartPole-v1 with Rainbow, at its default settings.
run: {env_steps: 200_000}
env: {id: CartPole-v1}
algo: {name: rainbow}
