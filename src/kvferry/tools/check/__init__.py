"""`kvferry check`: whether a deployment's caches line up.

`scenario` turns a deployment into two synthetic instances and a request. `run` moves that request and `plan_only` plans
it; both give a `result`. `sizing` works out what the plan asks of the links.
"""
