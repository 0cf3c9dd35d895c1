"""Text in and out: the tokenizer, chat templates, constraints and output parsers."""
