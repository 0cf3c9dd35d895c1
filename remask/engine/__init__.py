"""The scheduler, the paged KV cache, and the loop that runs them."""
