# CartPole-v1 with DQN, at its default settings.
run: {env_steps: 300_000}
env: {id: CartPole-v1}
algo: {name: dqn}
