"""Decoders and drafters. A decoder is a generator: it yields a pass, and receives its samples."""
