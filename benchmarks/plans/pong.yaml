# Without sticky actions, as the records play it, and then with them.
seconds: 180
seeds: [41, 42, 43]
episodes: 10
tasks:
  ALE/Pong-v5: {floor: -21, reference: 21}
variants:
  plain: --set env.kwargs.repeat_action_probability=0
  sticky: --time-limit 600
