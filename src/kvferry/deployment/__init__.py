"""Reads what describes a deployment, for `serve` and the tools.

`load` is the way in, and `description` holds what comes out. Between them, a module of `formats` finds the two sides
in a file, and a module of `engines` reads one side's settings and knows that engine's layout and rules.

| To add | Edit |
|---|---|
| A key of a serving file | `serving_keys` |
| A flag of `vllm serve` or `sglang serve` | `engines/vllm_flags`, `engines/sglang_flags` |
| A rule of an engine | `engines/vllm_rules`, `engines/sglang`, `engines/sglang_ferry` |
| A file format | a module in `formats`, listed in its `__init__` |
"""
