"""Presents a GGUF file as the Hugging Face checkpoint that llama.cpp converted it from."""
