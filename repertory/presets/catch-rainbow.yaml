# bsuite's catch with Rainbow.
run: {env_steps: 100_000, defaults: plain}
env: {id: bsuite/catch}
algo: {name: rainbow}
actors: {count: 1}
eval: {episodes: 100}
