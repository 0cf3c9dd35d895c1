"""DFlash heads: drafters that read their target's hidden states."""
