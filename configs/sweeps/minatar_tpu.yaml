# Every system on MinAtar, with three learning rates, for a TPU or GPU: a job on each chip.

systems: [mpo, vmpo, spo, ppo]
envs:
  - gymnax/Asterix-MinAtar
  - gymnax/Breakout-MinAtar
  - gymnax/Freeway-MinAtar
  - gymnax/SpaceInvaders-MinAtar
seeds: [0, 1, 2, 3, 4, 5, 6, 7]
overrides: {preset: accelerator}
grid: {system.learning_rate: [3e-4, 1e-3, 3e-3]}
max_members: 8  # A population keeps all its replay on one chip.
