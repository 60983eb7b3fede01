"""A deterministic fault simulator, which runs the production controller against a simulated cluster."""
