# Every system on Brax, with three learning rates, for a TPU or GPU: a job on each chip.

systems: [mpo, vmpo, spo, ppo]
envs: [brax/ant, brax/halfcheetah, brax/hopper, brax/humanoid, brax/walker2d]
seeds: [0, 1, 2, 3, 4, 5, 6, 7]
overrides: {preset: accelerator}
grid: {system.learning_rate: [3e-4, 1e-3, 3e-3]}
max_members: 8  # A population keeps all its replay on one chip.
rules:
  - {systems: mpo, envs: brax/humanoid, overrides: {system.buffer_size: 786_432}}
