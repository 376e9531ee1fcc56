seed: 0
num_seeds: 1
seeds: []
grid: {}
total_steps: 256
num_envs: 4
preset: cpu
init_from: null
stop_at_return: null
anneal_steps: 1024
env:
  name: gymnax/CartPole-v1
  kwargs: {}
  precision: highest
system:
  name: spo
  gamma: 0.99
  learning_rate: 0.001
  anneal: false
  weight_decay: 0.0
  max_grad_norm: 1.0
  rollout_length: 8
  normalise_observations: false
  normalise_values: false
  value_rate: 0.003
  critic_weight: 1.0
  ema_decay: null
  epsilon: 0.2
  epsilon_policy: 0.01
  epsilon_mean: 0.02
  epsilon_scale: 0.001
  per_dimension: true
  initial_temperature: 0.3
  initial_alpha: 1.0
  dual_learning_rate: 0.03
  buffer_size: 256
  warmup_steps: 64
  updates: 2
  batch_size: 8
  sequence_length: 4
  tau: 0.05
  num_particles: 4
  search_depth: 4
  search_gamma: 1.0
  resampling: periodic
  resample_period: 4
  ess_threshold: 0.5
  gae_lambda: 0.9
  root_noise: 0.1
  noise_concentration: 1.0
  store_next_obs: false
  value_scale: 30.0
network:
  name: shared
  shared: true
  torso:
  - 8
  action_head: []
  critic_head: []
  activation: relu
  layer_norm: false
  compute_dtype: float32
  channels:
  - 16
  - 32
  - 32
  memory: null
  memory_size: 64
  module: null
  kwargs: {}
  initial_scale: 0.7
  min_scale: 0.1
actors:
  threads: 1
  lag: 1
  workers: null
  timeout: 60.0
  devices: []
  on_cpu: false
eval:
  every_steps: 128
  episodes: 3
  greedy: true
  search: false
  max_steps: null
checkpoint:
  every_steps: 0
  every_seconds: 120.0
  keep_last: 1
  keep_best: 0
  replay: true
  refill_steps: 0
log:
  every_steps: 0
  console: true
  tensorboard: false
  wandb: false
  wandb_project: stoix-like
