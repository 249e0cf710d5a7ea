"""OpenAI's Responses API, without stored state or hosted tools."""
