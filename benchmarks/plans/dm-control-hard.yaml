# Three hard tasks of dm_control, whose returns lie between 0 and 1,000.
seconds: 1200
tasks:
  envpool/HumanoidStand-v1: {reference: 1000}
  envpool/HumanoidWalk-v1: {reference: 1000}
  envpool/DogStand-v1: {reference: 1000}
