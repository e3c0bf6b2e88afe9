# Eight medium tasks of dm_control, whose returns lie between 0 and 1,000.
seconds: 600
tasks:
  envpool/HopperHop-v1: {reference: 1000}
  envpool/AcrobotSwingup-v1: {reference: 1000}
  envpool/FishSwim-v1: {reference: 1000}
  envpool/FingerTurnHard-v1: {reference: 1000}
  envpool/CartpoleSwingupSparse-v1: {reference: 1000}
  envpool/QuadrupedRun-v1: {reference: 1000}
  envpool/WalkerRun-v1: {reference: 1000}
  envpool/CheetahRun-v1: {reference: 1000}
