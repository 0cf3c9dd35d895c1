"""A chat's images, from their URLs to embeddings at their places in a batch."""
