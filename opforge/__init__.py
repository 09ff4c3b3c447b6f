"""A kernel compiler: table-batched embeddings and FP8 GEMM from short specs."""
