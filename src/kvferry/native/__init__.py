"""The compiled extension. Its source is in csrc/."""
