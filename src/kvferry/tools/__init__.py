"""The commands that test and measure a deployment, and the synthetic ranks that they run."""
