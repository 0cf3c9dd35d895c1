"""Decoders: generators that yield the pass they want, and receive its predictions."""
