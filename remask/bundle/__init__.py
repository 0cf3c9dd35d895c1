"""A bundle: the folder of weights, tokenizer and manifest that a runtime loads."""
