# A GRU follows each torso.
memory: gru
