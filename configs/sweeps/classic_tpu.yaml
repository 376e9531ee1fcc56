# Every system on classic control, with three learning rates, for a TPU or GPU: a job on each chip.

systems: [mpo, vmpo, spo, ppo]
envs: [gymnax/cartpole, gymnax/acrobot, gymnax/pendulum]
seeds: [0, 1, 2, 3, 4, 5, 6, 7]
overrides: {preset: accelerator}
grid: {system.learning_rate: [3e-4, 1e-3, 3e-3]}
bounds:  # From a random policy's return to one that counts as solved.
  gymnax/cartpole: [22, 500]
  gymnax/acrobot: [-500, -80]
  gymnax/pendulum: [-1200, -150]
