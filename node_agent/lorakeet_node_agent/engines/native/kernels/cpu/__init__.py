"""The layers in C++, compiled for this CPU at first use."""
