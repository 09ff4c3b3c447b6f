"""What `convert` knows of transformers. It is imported only for a model that has such modules."""
