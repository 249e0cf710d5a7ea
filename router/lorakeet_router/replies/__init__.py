"""From tokens to a reply: its reasoning, text and tool calls, and the grammars that bind them."""
