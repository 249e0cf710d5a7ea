"""Who is calling, what they may call, how much, and what they used."""
