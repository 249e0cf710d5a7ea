"""The engine that drives a stock vLLM server over HTTP."""
