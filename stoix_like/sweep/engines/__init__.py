"""Where jobs run. An engine knows nothing of the graph."""
