# A 3 x 3 convolution that keeps every cell, for boards such as MinAtar's, Snake's and Sokoban's.
encoder: grid
channels: [16]
torso: [128]
