# The network of DQN (Mnih et al. 2015).
encoder: nature
channels: [32, 64, 64]
torso: [512]
