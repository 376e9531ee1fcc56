# Applied before a system's own presets. The format is described in docs/settings.md.

- envs: [gymnax/asterix, gymnax/breakout, gymnax/freeway, gymnax/seaquest, gymnax/spaceinvaders]
  settings:
    system: {normalise_observations: false}  # It would magnify the cells that seldom change.

- envs: [brax/*]
  settings:
    env: {kwargs: {backend: spring}}  # About 15 times as fast as Brax's default.

- envs: [brax/swimmer]
  settings:
    env: {kwargs: {backend: generalized}}  # The only one that it supports.

- envs: ["*"]
  accelerator:
    overlap_kernels: true
    checkpoint: {replay_in_best: false}

- envs: [gymnasium/*, dmc/*]
  accelerator:
    actors: {on_cpu: true}  # Or each step would wait behind the learner's kernels.
  actors.devices=*:
    actors: {on_cpu: false}

- envs: [jumanji/*, craftax/*]
  settings:
    system: {heavy_tails: true}

- envs: [jumanji/snake]
  settings:
    system: {normalise_observations: false}  # They lie in [0, 1], and most cells are mostly 0.

- envs: [craftax/*]
  settings:
    eval: {greedy: false}

- envs: [jumanji/sokoban]
  settings:
    eval: {env_kwargs: {split: held_out}}

- envs: [atari/*]
  settings:
    env: {reward_clip: 1}
    eval: {greedy: false}  # A greedy agent may never serve, and wait out the 108,000 frames.
  accelerator:
    actors: {workers: 8}
