"""From the folder that PEFT saved to the weights of a slot, or to a refusal."""
