"""`kvferry serve`: an OpenAI-compatible front end, and the workers behind it.

`plan` turns a deployment into commands and `launcher` runs them. A request enters at `frontend`, and `dispatcher`
takes it through a context and a generation worker, each chosen by a `router` and reached by a `worker_client`. Only the
front end handles text: workers take and give token ids, in vLLM's dialect of /v1/completions, which `worker` speaks for
the transformers engine and `sglang_api` translates for SGLang.
"""
