"""Three implementations of the model's layers, and the choice between them."""
