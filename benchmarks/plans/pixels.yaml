# Swing-up from pictures alone. The reference is DrQ-v2's published return at 200,000 frames.
seconds: 600
arguments: --set env.pixels=32 --set env.action_repeat=8
tasks:
  dm_control/cartpole-swingup: {reference: 807}
