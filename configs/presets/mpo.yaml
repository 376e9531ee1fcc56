# Tuned on seeds from 100 up, on a CPU. The format is described in docs/settings.md.

- envs: [gymnax/cartpole, gymnax/acrobot, gymnasium/cartpole, gymnasium/acrobot]
  settings:
    total_steps: 100_000
    # A greedier E-step drops actions before their values are known.
    system: {epsilon: 0.03, exploration: 0.05, anneal: true}
    eval: {every_steps: 2048}

- envs: [gymnax/cartpole, gymnasium/cartpole]
  settings:
    # A cart that drifts fails only after hundreds of steps.
    system: {gamma: 0.995, n_step: 8, random_actions: 0.2}

- envs: [gymnax/acrobot, gymnasium/acrobot]
  settings:
    eval: {every_steps: 4096}

- envs: [gymnax/pendulum, gymnasium/pendulum]
  settings:
    total_steps: 10_000
    num_envs: 8
    system: {n_step: 3, learning_rate: 3.0e-3, exploration: 0.05}
    network: {activation: silu}
    eval: {every_steps: 512}

- envs: [gymnax/*, python/*]
  accelerator:
    total_steps: 500_000
    num_envs: 128
    system: {batch_size: 512, buffer_size: 262_144, warmup_steps: 4096}
    eval: {every_steps: 16_384}

- envs: [gymnax/asterix, gymnax/breakout, gymnax/freeway, gymnax/spaceinvaders]
  settings:
    total_steps: 2_000_000
    num_envs: 64
    system:
      gamma: 0.995
      n_step: 3
      critic: hl_gauss
      learning_rate: 3.0e-3
      ema_decay: 0.995
      updates: 8
      batch_size: 256
      buffer_size: 30_000
      warmup_steps: 4096
      tau: 0.2
      epsilon: 0.01
      exploration: 0.03
      random_actions: 0.005  # One can end a game, so more would keep its late states unseen.
    network: {torso: [128, 128], critic_head: [128], layer_norm: true}
    eval: {every_steps: 100_000}
  accelerator: &accelerator
    total_steps: 20_000_000
    num_envs: 1024
    system: {updates: 32, batch_size: 1024, buffer_size: 1_048_576, warmup_steps: 16_384}
    network: {torso: [256, 256], critic_head: [256, 256]}
    eval: {every_steps: 500_000}

- envs: [brax/*]
  settings:
    total_steps: 2_000_000
    num_envs: 64
    system:
      gamma: 0.997  # At 0.99 a hopper settles for one dive.
      n_step: 12
      critic_weight: 10
      learning_rate: 2.0e-3
      batch_size: 256
      buffer_size: 200_000
      warmup_steps: 4096
      num_samples: 4
      exploration: 0.05
    network: {activation: silu}
    eval: {every_steps: 50_000}
  accelerator: *accelerator

- envs: [brax/inverted_pendulum]
  settings:
    system:
      gamma: 0.99
      n_step: 5
      learning_rate: 1.0e-3
      weight_decay: 0.1
      epsilon: 0.02
      epsilon_mean: 0.002
  cpu:
    eval: {every_steps: 25_000}

- envs: [playground/*]
  settings:
    total_steps: 500_000
    system: {critic_weight: 10, epsilon_mean: 0.005, exploration: 0.05, ema_decay: 0.999}
    network: {activation: silu, layer_norm: true}
    eval: {every_steps: 25_000, episodes: 16}
  accelerator: *accelerator

- envs: [gymnasium/lunarlander, gymnasium/lunarlandercontinuous]
  settings:
    total_steps: 300_000
    # Without the average, the greedy return swings by hundreds from one evaluation to the next.
    system: {ema_decay: 0.999, anneal: true, buffer_size: 300_000, exploration: 0.05}
    network: {shared: false, activation: silu}
    eval: {every_steps: 20_000}

- envs: [gymnasium/lunarlander]
  settings:
    system: {n_step: 3, tau: 0.02}

- envs: [gymnasium/lunarlandercontinuous]
  settings:
    system: {learning_rate: 2.0e-3, num_samples: 4, value_samples: 1}

- envs:
    - gymnasium/ant
    - gymnasium/halfcheetah
    - gymnasium/hopper
    - gymnasium/humanoid
    - gymnasium/humanoidstandup
    - gymnasium/swimmer
    - gymnasium/walker2d
  settings:
    total_steps: 300_000
    num_envs: 8
    system:
      n_step: 3
      updates: 24
      buffer_size: 300_000
      warmup_steps: 4096
      num_samples: 6
      value_samples: 1
      exploration: 0.05
      ema_decay: 0.999
    network:
      shared: false
      torso: [128, 128]
      critic_head: [128]
      activation: silu
      layer_norm: true
      min_scale: 0.2
    eval: {every_steps: 20_000, episodes: 8}

- envs: [gymnasium/halfcheetah]
  settings:
    system: {gamma: 0.97}  # At 0.99 some seeds settle for running on their heads.

- envs: ["*"]
  memory:  # A memory learns only from what lies within one window.
    system: {sequence_length: 8, burn_in: 4, batch_size: 32}
  offline:
    total_steps: 20_000
    system: {anneal: true, batch_size: 256}
    eval: {every_steps: 2048}
