# Around each system's accelerator preset. The report's curves against time show what to adopt.

systems: [mpo, vmpo, spo, ppo]
envs: [gymnax/cartpole, gymnax/pendulum, gymnax/breakout, brax/ant]
seeds: [100, 101, 102]
overrides: {preset: accelerator, checkpoint.replay: false}
grid: {system.learning_rate: [3e-4, 1e-3, 3e-3]}
max_members: 3
rules:
  - {envs: [gymnax/cartpole, gymnax/pendulum], grid: {num_envs: [128, 1024]}}
  - {envs: [gymnax/breakout, brax/ant], grid: {num_envs: [1024, 2048]}}
