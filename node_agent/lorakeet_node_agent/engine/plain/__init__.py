"""The layers in plain torch: the reference for the kernels, and what runs without them."""
