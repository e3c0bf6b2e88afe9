# dm_control's cartpole swing-up with SAC, at its default settings.
run: {env_steps: 500_000}
env: {id: dm_control/cartpole-swingup}
algo: {name: sac}
