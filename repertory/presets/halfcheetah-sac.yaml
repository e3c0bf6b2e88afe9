# HalfCheetah-v5 with SAC, for the shortest time to a good gait.
run: {env_steps: 3_000_000}
env: {id: HalfCheetah-v5}
algo: {name: sac}
actors: {count: 1, envs: 16}
replay: {warmup_rows: 10_000}
eval: {episodes: 5}
