# Tuned on seeds from 100 up, on a CPU. The format is described in docs/settings.md.

- envs: ["*"]
  except: [gymnax/cartpole, gymnax/acrobot, gymnax/pendulum]  # They pay from the first step.
  settings:
    system: {await_reward: true}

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
    system: {noise_hold: 8}  # Without it, one seed in five is slow to find the goal at all.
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
    eval: {every_steps: 65_536}

- envs: [gymnax/asterix, gymnax/breakout, gymnax/freeway, gymnax/seaquest, gymnax/spaceinvaders,
    jumanji/*, craftax/*, atari/*]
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
  accelerator:
    total_steps: 20_000_000
    num_envs: 1024
    system:
      updates: 32
      batch_size: 1024
      buffer_size: 1_048_576
      warmup_steps: 16_384
      compact_replay: true
    network: {torso: [256, 256], critic_head: [256, 256]}
    eval: {every_steps: 2_097_152}

- envs: [jumanji/*, craftax/*, atari/*]
  settings:
    total_steps: 1_000_000
    system: {gamma: 0.99, learning_rate: 1.0e-3, compact_replay: true}
  accelerator:
    total_steps: 20_000_000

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
    system:
      gamma: 0.93
      n_step: 2
      critic: scalar
      anneal: true
      buffer_size: 200_000
      tau: 0.02
      epsilon: 0.003
    eval: {every_steps: 204_800}
  accelerator:
    system: {buffer_size: 262_144}
    eval: {every_steps: 4_194_304}

- envs: [atari/*]
  settings:
    total_steps: 500_000
    num_envs: 8
    system:
      updates: 8
      batch_size: 32
      buffer_size: 100_000
      learning_rate: 5.0e-4
      tau: 0.02
      num_atoms: 21
    network: {torso: [256], critic_head: []}
    eval: {every_steps: 102_400, episodes: 8}
  accelerator:
    total_steps: 10_000_000
    num_envs: 32
    system: {updates: 8, batch_size: 256, buffer_size: 1_000_000, learning_rate: 2.5e-4}
    network: {encoder: nature, channels: [32, 64, 64], torso: [512], critic_head: []}
    eval: {every_steps: 1_024_000}
    checkpoint: {every_seconds: 1800}

- envs: [gymnasium/lunarlander]
  settings:
    total_steps: 300_000
    system:
      n_step: 3
      tau: 0.02
      ema_decay: 0.999  # Without it the greedy return swings by hundreds between evaluations.
      anneal: true
      buffer_size: 300_000
      exploration: 0.05
    network: {shared: false, activation: silu}
    eval: {every_steps: 20_000}

# Every other task with continuous actions. docs/mpo.md says what each part is for.
- envs: [brax/*, dmc/*, playground/*, gymnax/pointrobot, gymnax/reacher, gymnax/swimmer]
  if_continuous: [gymnasium/*, python/*]
  except: [gymnasium/pendulum, gymnasium/mountaincarcontinuous]
  settings:
    total_steps: 100_000
    num_envs: 4
    system:
      preconditioner: soap
      learning_rate: 2.0e-3
      anneal: true
      anneal_to: 0.05
      anneal_gamma: true
      ema_decay: 0.995
      max_grad_norm: 100
      heavy_tails: true
      lowest_head: if_terminal
      batch_size: 128
      buffer_size: 200_000
      warmup_steps: 2048
      recency: 2
      tau: 0.025
      critic: categorical
      value_units: rewards
      returns: trace
      n_step: 5
      retrace_lambda: 1
      trace_power: 0.1
      adaptive_trace: true
      e_step_form: gradient
      scoring_critic: online
      policy_stride: 2
      value_samples: 1
      entropy_floor: -0.5
      sparse_entropy: 1
      noise_hold: 64
      hold_below: 0.05
      epsilon_mean: 0.005
      initial_temperature: 0.03
      dual_learning_rate: 0.01
    network:
      shared: false
      torso: []
      action_head: [128, 128]
      critic_head: [128, 128, 128]
      unit_norm: true
      q_heads: 2
      min_scale: 0.01
    eval: {every_steps: 10_000, episodes: 10}
  one_action:  # With so little to learn at each step, a longer horizon is affordable.
    system: {gamma: 0.995}
  many_actions:
    system: {epsilon_mean: 0.02}
  quick:
    total_steps: 400_000
    num_envs: 32
    system: {gamma: 0.997, n_step: 12, anneal_gamma: false}
    eval: {every_steps: 20_000}
  large:
    total_steps: 1_000_000
    system:
      {updates: 32, batch_size: 256, buffer_size: 1_000_000, learning_rate: 1.0e-3, num_atoms: 101}
    network: {action_head: [256, 256], critic_head: [256, 256, 256]}
    eval: {every_steps: 50_000}
    checkpoint: {every_seconds: 900}
  offline:  # Recorded actions have no probabilities for a trace to go by.
    system: {returns: n_step, policy_stride: 1, anneal_gamma: false}
    network: {min_scale: 0.1}
  system.gamma=*:
    system: {anneal_gamma: false}
  system.returns=retrace:
    system: {critic: hl_gauss}
  system.normalise_values=false:
    system: {critic: scalar}
  system.entropy_floor=*:
    system: {sparse_entropy: null}
  system.noise_hold=*:
    system: {hold_below: null}
  network.shared=true:
    network: {torso: [128], action_head: [128], critic_head: [128, 128]}

- envs: [brax/*, playground/*]
  accelerator:
    total_steps: 10_000_000
    num_envs: 1024
    system: {updates: 32, batch_size: 2048, buffer_size: 1_048_576, warmup_steps: 16_384}
    network: {action_head: [256, 256], critic_head: [256, 256, 256]}
    eval: {every_steps: 1_048_576, episodes: 32}

- envs: [gymnax/mountaincar, gymnasium/mountaincar]
  settings:
    total_steps: 150_000
    system:
      noise_hold: 64
      random_actions: 0.3
      epsilon: 0.03
      exploration: 0.05
      anneal: true
      ema_decay: 0.995

- envs: [gymnax/mountaincarcontinuous, gymnasium/mountaincarcontinuous]
  settings:
    total_steps: 30_000
    num_envs: 8
    system: {noise_hold: 128, entropy_floor: 0, warmup_steps: 4096, exploration: 0.05}
    network: {activation: silu}
    eval: {every_steps: 2048, episodes: 8}

- envs: ["*"]
  memory:  # A memory learns only from what lies within one window.
    system: {sequence_length: 8, burn_in: 4, batch_size: 32}
  offline:
    total_steps: 20_000
    system: {anneal: true, batch_size: 256}
    eval: {every_steps: 2048}
