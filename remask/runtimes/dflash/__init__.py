"""A DFlash head on each runtime: its block pass is an ordinary one, and it writes a context."""
