"""`kvferry serve`: an OpenAI-compatible front end, and the workers behind it.

`plan` turns a deployment into commands and `launcher` runs them. A request enters at `frontend`, which splits it by
prompt and sample. `dispatcher` takes each part through a context and a generation worker, each chosen by a `router` and
reached by a `worker_client`, and `answer` joins the results. Where all workers run vLLM, or all SGLang, a part is a
`relayed_request`, which the engine reads itself. Otherwise it is a `token_request`: workers take and give token ids, in
vLLM's dialect of /v1/completions, which `worker` speaks for transformers and `sglang_api` translates for SGLang.
"""
