"""The sources of draft tokens for speculative decoding."""
