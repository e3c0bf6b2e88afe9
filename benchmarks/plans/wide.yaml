# The tasks on which defaults are chosen, by the interquartile mean and the lowest score. With those
# of held-out.yaml they are 18. Gymnasium's references are SAC's published return at 1M env steps,
# but Swimmer's is about the best known.
seconds: 300
tasks:
  HalfCheetah-v5: {reference: 11321}
  Walker2d-v5: {reference: 4537}
  Ant-v5: {reference: 5732}
  Swimmer-v5: {reference: 360}
  envpool/HopperHop-v1: {reference: 1000}
  envpool/AcrobotSwingup-v1: {reference: 1000}
  envpool/FishSwim-v1: {reference: 1000}
  envpool/HumanoidStand-v1: {reference: 1000}
  envpool/DogStand-v1: {reference: 1000}
  envpool/MetaWorld/Push-v3: &with-a-goal
    measure: success_rate
    reference: 1
    arguments: --set env.kwargs.partially_observable=false
  envpool/MetaWorld/PickPlace-v3: *with-a-goal
  envpool/myoHandReachRandom-v0: {measure: success_rate, reference: 1}
