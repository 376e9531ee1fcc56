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
    checkpoint: {replay_in_best: false}

- envs: [gymnasium/*, dmc/*]
  accelerator:
    actors: {on_cpu: true}  # Or each step would wait behind the learner's kernels.
  actors.devices=*:
    actors: {on_cpu: false}
