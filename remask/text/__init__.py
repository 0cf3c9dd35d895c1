"""Text in and out: tokenizer, chat template, and the stream of settled characters."""
