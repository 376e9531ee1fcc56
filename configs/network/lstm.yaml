# An LSTM follows each torso.
memory: lstm
