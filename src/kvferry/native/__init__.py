"""The binding of the native core, whose source is in csrc/."""
