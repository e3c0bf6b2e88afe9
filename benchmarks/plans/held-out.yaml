# Tasks that play no part in the choice of defaults. A floor is the mean return of 20 episodes of
# random play. dm_control's returns end at 1,000. HumanoidStandup's have no end, so its reference is
# what the defaults once reached. BipedalWalker counts as solved at 300.
seconds: 300
tasks:
  dm_control/walker-run: {reference: 1000, floor: 23}
  dm_control/quadruped-run: {reference: 1000, floor: 154}
  HumanoidStandup-v5: {reference: 231339, floor: 33208}
  BipedalWalker-v3: {reference: 300, floor: -98}
  dm_control/finger-spin: {reference: 1000}
  dm_control/reacher-hard: {reference: 1000, floor: 18}
