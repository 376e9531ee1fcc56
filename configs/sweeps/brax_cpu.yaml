# Every system on Brax, on a short budget, for a CPU.

systems: [mpo, vmpo, spo, ppo]
envs: [brax/inverted_pendulum, brax/hopper]
seeds: [0, 1, 2]
overrides: {preset: cpu, total_steps: 5e5, eval.every_steps: 51_200}
