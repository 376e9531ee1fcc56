seed: 0
num_seeds: 1
seeds: []
grid: {}
total_steps: 2048
num_envs: 4
preset: cpu
init_from: null
stop_at_return: null
anneal_steps: 2048
env:
  name: python/tests.cue_tasks:PriceWindow
  kwargs: {}
  precision: highest
system:
  name: ppo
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
  epochs: 4
  minibatches: 4
  gae_lambda: 0.95
  entropy_weight: 0.01
  clip: 0.2
network:
  name: shared
  shared: true
  torso:
  - 8
  action_head: []
  critic_head: []
  activation: relu
  layer_norm: true
  compute_dtype: float32
  channels:
  - 2
  memory: null
  memory_size: 64
  module: null
  kwargs: {}
  initial_scale: 0.7
  min_scale: 0.1
dataset:
  name: null
  offline: false
  fraction: 0.5
  statistics: moments
  memory_mb: 256
  download: false
actors:
  threads: 1
  lag: 1
  workers: 0
  timeout: 60.0
  devices: []
  on_cpu: false
eval:
  every_steps: 0
  episodes: 8
  greedy: true
  search: false
  max_steps: null
checkpoint:
  every_steps: 0
  every_seconds: 120.0
  keep_last: 1
  keep_best: 1
  replay: true
  refill_steps: 0
log:
  every_steps: 0
  console: true
  tensorboard: false
  wandb: false
  wandb_project: stoix-like
