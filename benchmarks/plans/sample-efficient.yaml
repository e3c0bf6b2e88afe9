# 100,000 env steps. A reference is FlashSAC's published return at that many, from its authors'
# result files. The learner is nearly all of the work, so two runs go side by side.
seconds: 1200
seeds: [0, 1]
jobs: 2
arguments: sample-efficient --inline --env-steps 100000
tasks:
  HalfCheetah-v5: {reference: 9815}
  Walker2d-v5: {reference: 3299}
  Ant-v5: {reference: 3196}
