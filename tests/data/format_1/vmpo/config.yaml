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
  name: vmpo
  gamma: 0.99
  learning_rate: 0.001
  anneal: true
  weight_decay: 0.0
  max_grad_norm: 1.0
  rollout_length: 32
  normalise_observations: true
  normalise_values: true
  value_rate: 0.05
  critic_weight: 1.0
  ema_decay: null
  epsilon: 0.1
  epsilon_policy: 0.01
  epsilon_mean: 0.02
  epsilon_scale: 0.001
  per_dimension: true
  initial_temperature: 1.0
  initial_alpha: 1.0
  dual_learning_rate: 0.03
  epochs: 4
  minibatches: 4
  gae_lambda: 0.95
  entropy_weight: 0.01
  target_period: 1
network:
  name: lstm
  shared: true
  torso:
  - 8
  action_head: []
  critic_head: []
  activation: relu
  layer_norm: true
  compute_dtype: float32
  channels:
  - 16
  - 32
  - 32
  memory: lstm
  memory_size: 4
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
