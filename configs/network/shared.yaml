# One torso feeds both heads.
shared: true
