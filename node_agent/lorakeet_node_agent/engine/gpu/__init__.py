"""The layers as Triton kernels, with CUDA graphs for decoding."""
