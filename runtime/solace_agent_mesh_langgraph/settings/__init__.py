"""Settings, in groups that are read from the environment."""
