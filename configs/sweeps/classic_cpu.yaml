# Every system on classic control, with its presets, for a CPU.

systems: [mpo, vmpo, spo, ppo]
envs: [gymnax/cartpole, gymnax/acrobot, gymnax/pendulum]
seeds: [0, 1, 2, 3, 4]
overrides: {preset: cpu}
bounds:  # From a random policy's return to one that counts as solved.
  gymnax/cartpole: [22, 500]
  gymnax/acrobot: [-500, -80]
  gymnax/pendulum: [-1200, -150]
