# Two tasks of dm_control, whose returns lie between 0 and 1,000.
seconds: 600
tasks:
  dm_control/cheetah-run: {reference: 1000}
  dm_control/finger-turn-hard: {reference: 1000}
