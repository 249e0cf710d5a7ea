"""A vLLM KV connector that copies blocks between vLLM and its node agent's shared memory.

It runs inside a stock vLLM, so it imports only what vLLM itself needs, and nothing of Lorakeet's.
"""
