"""The steps of `run`: reading an experiment file, executing it, and its replication package."""
