"""What a router remembers of its requests. It holds no prompt and no reply."""
