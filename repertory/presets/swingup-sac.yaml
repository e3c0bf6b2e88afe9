# dm_control's cartpole swing-up with SAC.
run: {env_steps: 500_000, defaults: plain}
env: {id: dm_control/cartpole-swingup}
algo: {name: sac}
actors: {count: 1}
eval: {episodes: 5}
