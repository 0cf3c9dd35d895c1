"""Answers a file of requests, as OpenAI's batch API does."""
