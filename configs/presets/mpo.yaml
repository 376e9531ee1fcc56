- envs: [gymnax/cartpole]
  settings: {total_steps: 40_000, eval: {every_steps: 4096}}
