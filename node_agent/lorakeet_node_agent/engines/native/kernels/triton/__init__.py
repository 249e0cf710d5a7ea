"""The layers in Triton, with CUDA graphs for decoding."""
