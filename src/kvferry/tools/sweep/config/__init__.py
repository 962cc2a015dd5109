"""From a config file to a Plan."""
