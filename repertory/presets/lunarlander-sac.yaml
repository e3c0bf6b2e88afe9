# LunarLanderContinuous-v3 with SAC.
run: {env_steps: 600_000, defaults: plain}
env: {id: LunarLanderContinuous-v3}
algo: {name: sac}
actors: {count: 1, envs: 16}
