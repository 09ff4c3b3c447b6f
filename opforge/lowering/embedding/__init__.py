"""Table-batched embeddings: plans, and the modules that they render to."""
