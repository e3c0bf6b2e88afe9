# The five MuJoCo tasks with `--env` alone. A reference is SAC's published return at 1M env steps,
# from the result files of SimbaV2's authors.
seconds: 600
seeds: [0, 1]
tasks:
  HalfCheetah-v5: {reference: 11321}
  Hopper-v5: {reference: 2786}
  Walker2d-v5: {reference: 4537}
  Ant-v5: {reference: 5732}
  Humanoid-v5: {reference: 4824}
