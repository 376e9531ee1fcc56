"""Everything on the host around a runtime: configuration, the outer loop and the run directory."""
