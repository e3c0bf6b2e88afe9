# Tasks that play no part in the choice of defaults, beside the first release. A floor is the mean
# return of 20 episodes of random play.
seconds: 300
tasks:
  dm_control/walker-run: {reference: release, floor: 23}
  dm_control/quadruped-run: {reference: release, floor: 154}
  HumanoidStandup-v5: {reference: release, floor: 33208}
variants:
  defaults: ""
  release: ""
