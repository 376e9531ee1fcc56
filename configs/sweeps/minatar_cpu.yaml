# Every system on MinAtar, on a short budget, for a CPU.

systems: [mpo, vmpo, spo, ppo]
envs:
  - gymnax/Asterix-MinAtar
  - gymnax/Breakout-MinAtar
  - gymnax/Freeway-MinAtar
  - gymnax/SpaceInvaders-MinAtar
seeds: [0, 1, 2]
overrides: {preset: cpu, total_steps: 5e5, eval.every_steps: 51_200}
