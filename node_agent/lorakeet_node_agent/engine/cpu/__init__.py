"""The layers as C++ kernels, compiled for the CPU at hand."""
