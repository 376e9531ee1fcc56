"""The machine and the process: hosts, devices, signals, compilation and library patches."""
