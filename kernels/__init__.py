"""C++ and CUDA sources, and the CPU libraries built from them."""
