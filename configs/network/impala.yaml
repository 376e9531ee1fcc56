# The residual network of IMPALA (Espeholt et al. 2018).
encoder: impala
channels: [16, 32, 32]
torso: [256]
