"""Where a transfer's span belongs in vLLM's traces, and how it gets there."""

from typing import Any


def traceparent(request: Any) -> str | None:
    """The parent of vLLM's own span for the request. vLLM keeps the header only if it has a collector."""
    return request.trace_headers.get("traceparent") if request.trace_headers else None


def ensure_provider(vllm_config: Any) -> None:
    """In a worker. vLLM gives it a provider only if it descends from an API server, so not under Ray or headless."""
    if (endpoint := vllm_config.observability_config.otlp_traces_endpoint) is None:
        return
    from opentelemetry import trace
    from vllm.tracing import init_tracer

    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        init_tracer("vllm.worker", endpoint)
