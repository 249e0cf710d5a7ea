"""The layers in plain torch. The other kernels are checked against them."""
