# A reference is DQN's training return at 5M steps, read from the plot of MinAtar's authors.
seconds: 600
episodes: 100
tasks:
  MinAtar/Breakout-v1: {reference: 10}
  MinAtar/SpaceInvaders-v1: {reference: 44}
