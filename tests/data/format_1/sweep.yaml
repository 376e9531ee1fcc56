systems: mpo
envs: gymnax/cartpole
seeds: [0, 1]
overrides:
  total_steps: 320
  num_envs: 4
  network: {torso: [8], critic_head: []}
  system: {updates: 2, batch_size: 8, buffer_size: 200, warmup_steps: 64}
  eval: {episodes: 5, every_steps: 128}
  checkpoint: {keep_best: 0, every_steps: 256}
grid: {system.learning_rate: [1e-3, 3e-2]}
evaluation: {episodes: 5}
