# Five tasks of Meta-World that SAC finds hard. EnvPool hides their goals unless it is told not to.
seconds: 900
episodes: 50
tasks:
  envpool/MetaWorld/Push-v3: &with-a-goal
    measure: success_rate
    reference: 1
    arguments: --set env.kwargs.partially_observable=false
  envpool/MetaWorld/PickPlace-v3: *with-a-goal
  envpool/MetaWorld/Assembly-v3: *with-a-goal
  envpool/MetaWorld/LeverPull-v3: *with-a-goal
  envpool/MetaWorld/StickPull-v3: *with-a-goal
