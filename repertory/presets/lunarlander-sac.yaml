# LunarLanderContinuous-v3 with SAC, at its default settings.
run: {env_steps: 600_000}
env: {id: LunarLanderContinuous-v3}
algo: {name: sac}
