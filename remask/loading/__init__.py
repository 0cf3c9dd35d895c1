"""From a model's name to a runtime that works: choosing, calibrating, building and checking."""
