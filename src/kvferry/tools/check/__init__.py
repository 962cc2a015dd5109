"""`kvferry check`: whether a deployment's caches line up."""
