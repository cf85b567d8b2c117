"""The few basic operations that kernels are made of, and their translation to LLVM."""
