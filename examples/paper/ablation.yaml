envs: [python/ferry:Ferry]
seeds: [0, 1, 2, 3, 4]
overrides:
  total_steps: 40_000
  env.schedule.distance: [[0, 3], [30_000, 25]]  # Evaluations start 25 away.
  eval.env_kwargs.current: 0.4  # Training has 0.1.
  eval.every_steps: 2048
variants:
  V-MPO: {system: vmpo}
  V-MPO without curriculum: {system: vmpo, overrides: {env.schedule.distance: 25}}
baselines: baseline.csv
names: {"python/ferry:Ferry": Ferry}
