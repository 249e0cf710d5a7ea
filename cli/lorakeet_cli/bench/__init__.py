"""`lorakeet bench`: an open-loop load generator for any OpenAI endpoint."""
