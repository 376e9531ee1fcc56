# Tuned on seeds from 100 up, on a CPU. The format is described in docs/settings.md.

- envs: ["*"]
  settings:
    total_steps: 500_000
    system: {anneal: true}
    # Unbounded features make the critic pessimistic about states that it has not seen.
    network: {critic_head: [64], layer_norm: true}
    eval: {every_steps: 20_480}

- envs: [gymnax/cartpole, gymnax/acrobot, gymnax/pendulum]
  cpu: {compile_effort: low}  # A run this short spends most of its time being compiled.
  total_steps=*: &longer {compile_effort: full}
  num_seeds=*: *longer
  seeds=*: *longer
  grid=*: *longer

- envs: [gymnax/cartpole, gymnax/acrobot, gymnasium/cartpole, gymnasium/acrobot]
  settings:
    total_steps: 200_000
    eval: {every_steps: 8192}

- envs: [gymnax/pendulum, gymnasium/pendulum]
  settings:
    total_steps: 200_000
    num_envs: 8
    system:
      gamma: 0.95
      gae_lambda: 0.7
      rollout_length: 200  # A whole episode. They all start together, so less is one phase of it.
      epochs: 8
      minibatches: 8
      learning_rate: 3.0e-3
      entropy_weight: 0.03
      epsilon: 0.02
      epsilon_mean: 0.05
    network: {activation: silu, layer_norm: false, initial_scale: 1.2}
    eval: {every_steps: 9600}

- envs: [gymnax/mountaincar*, gymnasium/mountaincar*]
  settings:
    total_steps: 300_000
    system: {noise_hold: 64}

- envs: [gymnax/*, python/*]
  accelerator:
    total_steps: 2_000_000
    num_envs: 256
    eval: {every_steps: 131_072}

- envs: [gymnax/asterix, gymnax/breakout, gymnax/freeway, gymnax/seaquest, gymnax/spaceinvaders]
  settings:
    total_steps: 5_000_000
    num_envs: 64
    system:
      gamma: 0.995
      gae_lambda: 0.7
      epochs: 2
      minibatches: 8
      learning_rate: 3.0e-3
      entropy_weight: 0.2
      epsilon: 0.3
      epsilon_policy: 0.03
    network: {shared: false, torso: [128, 128], critic_head: [], layer_norm: false}
    eval: {every_steps: 204_800}
  accelerator: &accelerator
    total_steps: 50_000_000
    num_envs: 2048
    system: {minibatches: 16}
    network: {torso: [256, 256]}
    eval: {every_steps: 4_194_304}

- envs: [brax/*, playground/*]
  settings:
    total_steps: 5_000_000
    num_envs: 128
    system:
      {gamma: 0.997, gae_lambda: 0.97, rollout_length: 64, minibatches: 8, entropy_weight: 0.01}
    network: {shared: false, activation: tanh, layer_norm: false}
    eval: {every_steps: 98_304}
  accelerator: *accelerator

- envs: [brax/hopper]
  cpu:
    total_steps: 10_000_000
    eval: {every_steps: 491_520}

- envs: [brax/ant]
  settings:
    system: {gamma: 0.97, gae_lambda: 0.9, rollout_length: 16}
  accelerator:
    num_envs: 4096
  cpu:
    total_steps: 7_000_000
    eval: {every_steps: 307_200}

- envs: [brax/inverted_pendulum]
  settings:
    # Without decay the policy's gain grows until it chatters, and the cart swings into the rail.
    system: {weight_decay: 0.3}

- envs: [gymnasium/lunarlander, gymnasium/lunarlandercontinuous]
  settings:
    total_steps: 1_000_000
    system:
      {gamma: 0.999, gae_lambda: 0.98, rollout_length: 128, minibatches: 8, entropy_weight: 0.01}
    network: {shared: false}
    eval: {every_steps: 102_400}

- envs: [jumanji/*]
  settings:
    total_steps: 2_000_000
    num_envs: 64
    system: {minibatches: 8}
    network: {torso: [128, 128], critic_head: []}
    eval: {every_steps: 204_800}
  accelerator: *accelerator

- envs: [gymnax/asterix, gymnax/freeway, gymnax/seaquest, gymnax/spaceinvaders,
    jumanji/snake, jumanji/sokoban]
  settings:
    network: {encoder: grid, channels: [16], torso: [128]}
  accelerator:
    network: {channels: [32, 32], torso: [256]}

# On a CPU a convolution would cost Breakout time, and gain it no score.
- envs: [gymnax/asterix, gymnax/breakout, gymnax/freeway, gymnax/seaquest, gymnax/spaceinvaders]
  accelerator:
    network: {encoder: grid, channels: [16], torso: [256]}

- envs: [craftax/*]
  settings:
    total_steps: 1_000_000
    num_envs: 32
    system: {gamma: 0.925, gae_lambda: 0.625, epochs: 3, minibatches: 4, entropy_weight: 0.01}
    network: {torso: [128, 128], critic_head: []}
    eval: {every_steps: 204_800}
  accelerator:  # The sizes of Craftax's own PPO.
    total_steps: 1_000_000_000
    num_envs: 1024
    system:
      gamma: 0.99
      gae_lambda: 0.8
      rollout_length: 64
      epochs: 4
      minibatches: 8
      learning_rate: 2.0e-4
    network: {torso: [512, 512, 512]}
    eval: {every_steps: 33_554_432}

- envs: [atari/*]
  settings:
    total_steps: 1_000_000
    num_envs: 8
    system: {rollout_length: 64, epochs: 3, learning_rate: 7.0e-4, entropy_weight: 0.03}
    network: {torso: [256], critic_head: []}
    eval: {every_steps: 204_800, episodes: 8}
  accelerator:
    total_steps: 10_000_000
    num_envs: 32
    system: {rollout_length: 128, epochs: 4, minibatches: 8, learning_rate: 2.5e-4}
    network: {encoder: nature, channels: [32, 64, 64], torso: [512]}
    eval: {every_steps: 1_024_000}
