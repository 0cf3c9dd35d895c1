"""The OpenAI and Mercury routes. The gateway only translates: every feature is the engine's."""
