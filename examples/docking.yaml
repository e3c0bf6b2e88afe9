run: {stop_return: -6, env_steps: 200_000}
env:
  id: docking:Docking
  kwargs: {mass_kg: 5}
  max_episode_steps: 50
algo:
  name: sac
  policy: docking:Policy
  critic: docking:Critic
