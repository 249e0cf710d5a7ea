"""An engine that is a stock vLLM server beside the agent."""
