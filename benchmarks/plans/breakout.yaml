# The reference is the score of the DQN paper's human tester.
seconds: 900
seeds: [41]
tasks:
  ALE/Breakout-v5: {floor: 1.7, reference: 31.8}
