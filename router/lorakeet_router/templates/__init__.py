"""From a conversation to the text of its prompt, as each chat template needs it."""
