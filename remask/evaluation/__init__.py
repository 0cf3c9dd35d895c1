"""`remask eval`: what decoding settings cost in quality, on our engine or any server."""
