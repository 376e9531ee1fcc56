# Tuned on seeds from 100 up, on a CPU. The format is described in docs/settings.md.

- envs: ["*"]
  settings:
    # Unbounded features make the critic pessimistic about states that it has not seen.
    network: {critic_head: [64], layer_norm: true}

- envs: [gymnax/cartpole, gymnax/acrobot, gymnax/pendulum]
  settings:
    total_steps: 50_000
    eval: {every_steps: 2048}

- envs: [gymnax/acrobot]
  settings:
    system: {ema_decay: 0.99}

# The reference layout: docs/spo.md. Any change here that adds a leaf to the checkpoint breaks it.
- envs: [gymnax/cartpole]
  settings:
    total_steps: 80_000
    system:
      anneal: true
      epsilon: 0.05
      store_next_obs: false
      normalise_observations: false
      normalise_values: false
      value_scale: 30
    network: {torso: [64, 64, 64], critic_head: [], layer_norm: false}

- envs: [gymnax/mountaincar]
  settings:
    total_steps: 100_000
    system: {noise_hold: 64}

- envs: [gymnax/mountaincarcontinuous]
  settings:
    total_steps: 60_000
    # Until the flag is found, all that there is to learn is to stand still.
    system: {noise_hold: 256, await_reward: true, warmup_steps: 4096, epsilon_scale: 1.0e-5}

- envs: [gymnax/*, python/*]
  accelerator:
    total_steps: 400_000
    num_envs: 128
    system: {batch_size: 64, buffer_size: 32_768, warmup_steps: 4096}
    eval: {every_steps: 65_536}

- envs: [gymnax/asterix, gymnax/breakout, gymnax/freeway, gymnax/seaquest, gymnax/spaceinvaders,
    jumanji/*, craftax/*]
  settings:
    total_steps: 1_000_000
    num_envs: 64
    system:
      learning_rate: 2.0e-3
      anneal: true
      ema_decay: 0.995
      rollout_length: 16
      batch_size: 32
      buffer_size: 8192
      num_particles: 8
    network: {torso: [128, 128], critic_head: [], layer_norm: false}
    eval: {every_steps: 51_200}
  accelerator: &accelerator  # The paper's sizes.
    total_steps: 20_000_000
    num_envs: 1024
    system:
      rollout_length: 32
      updates: 128
      batch_size: 32
      sequence_length: 32
      buffer_size: 65_536
      num_particles: 16
      search_depth: 4
      resample_period: 4
    network: {torso: [256, 256]}
    eval: {every_steps: 2_097_152}

- envs: [gymnax/asterix, gymnax/breakout, gymnax/freeway, gymnax/seaquest, gymnax/spaceinvaders,
    jumanji/*]
  settings:
    system:
      search: halving
      search_gamma: 0.99
      search_value_share: 0.5
      epsilon: 0.5
      root_noise: 0.02
    network: {layer_norm: true}
  # Only `smc` resamples.
  system.resampling=*: &smc {system: {search: smc}}
  system.resample_period=*: *smc
  system.ess_threshold=*: *smc

- envs: [gymnax/asterix, gymnax/breakout, gymnax/freeway, gymnax/seaquest, gymnax/spaceinvaders]
  settings:
    system: {epsilon: 0.1}  # A sharper target helps the search, and hurts the bare network.
  cpu:
    system: {num_particles: 5, buffer_size: 4096, tau: 0.2}

- envs: [gymnax/asterix, gymnax/freeway, gymnax/seaquest]
  settings:
    network: {encoder: grid, channels: [16], torso: [128]}
  accelerator:
    network: {torso: [256]}

- envs: [gymnax/freeway]
  settings:
    system: {epsilon: 0.5}

- envs: [gymnax/breakout, gymnax/spaceinvaders]
  settings:
    system: {search_value_share: 1.0}
    network: {unit_norm: true}
  cpu:
    system: {preconditioner: soap, max_grad_norm: 100}

- envs: [gymnax/breakout]
  settings:
    # The ball can fall into a cycle that never reaches the last bricks.
    system: {gamma: 0.995, search_gamma: 0.995, root_noise: 0.25, search_depth: 24}
  cpu:
    system: {num_particles: 6, updates: 48, buffer_size: 8192, ema_decay: 0.999}
    network: {torso: [256, 128]}

- envs: [gymnax/spaceinvaders]
  settings:
    system: {gamma: 0.97, search_gamma: 0.97, epsilon: 0.05, search_depth: 6}
    network: {shared: false}
  cpu:
    system: {num_particles: 4}

- envs: [jumanji/*]
  cpu:
    eval: {every_steps: 204_800}

- envs: [jumanji/rubikscube*]
  settings:
    system: {gamma: 0.9, search_gamma: 0.9, epsilon: 0.3, root_noise: 0.1}
    network: {torso: [256, 256], unit_norm: true}
  cpu:
    total_steps: 2_000_000
    system: {num_particles: 12, search_depth: 3, preconditioner: soap, max_grad_norm: 100}

- envs: [jumanji/game2048]
  settings:
    system: {gamma: 0.995, search_gamma: 0.995, num_particles: 16, scenarios: 4, search_depth: 3}
    network: {unit_norm: true}
  cpu:
    system: {preconditioner: soap, max_grad_norm: 100}

- envs: [jumanji/snake, jumanji/sokoban]
  settings:
    network: {encoder: grid, channels: [16], torso: [128]}
  accelerator:
    network: {channels: [32, 32], torso: [256]}

- envs: [jumanji/sokoban]
  settings:
    system: {gamma: 0.95, search_gamma: 0.95, epsilon: 0.1}
    network: {unit_norm: true}
  cpu:
    total_steps: 1_500_000
    system: {num_particles: 4, search_depth: 6, tau: 0.2, preconditioner: soap, max_grad_norm: 100}
    network: {channels: [16, 16]}

- envs: [jumanji/snake]
  cpu:
    # A deeper search plays better, but trains a worse network: evaluate with a larger depth.
    system: {num_particles: 4}
    network: {channels: [8]}

- envs: [brax/*, playground/*]
  settings:
    total_steps: 2_000_000
    num_envs: 32
    system:
      gamma: 0.997
      gae_lambda: 0.97
      learning_rate: 2.0e-3
      rollout_length: 32
      sequence_length: 32
      buffer_size: 8192
      num_particles: 4  # On a CPU the simulator is nearly all of the cost.
      search_depth: 6
      resample_period: 6
      epsilon: 0.5
      epsilon_scale: 0.01
    network: {shared: false, activation: tanh, layer_norm: false, min_scale: 0.05}
    eval: {every_steps: 51_200}
  accelerator: *accelerator

- envs: [brax/inverted_pendulum]
  settings:
    system: {weight_decay: 0.3, anneal: true}
  cpu:
    total_steps: 400_000
    eval: {every_steps: 10_240}
