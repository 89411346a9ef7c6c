"""numba, LLVM and BLAS plumbing for the compiled loops. It holds no mathematics of the model."""
