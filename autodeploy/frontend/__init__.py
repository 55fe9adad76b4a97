"""All knowledge of transformers. `hub` and `info` do not import it, so that a warm start need not."""
