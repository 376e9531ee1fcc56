"""What watches a run from the host: the console, the loggers and the learning curve."""
