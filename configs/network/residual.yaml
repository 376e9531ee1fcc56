# An MLP of residual blocks.
torso: [256]
residual_blocks: 2
