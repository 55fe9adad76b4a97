"""Where weights come from, and how each final tensor derives from them. Nothing here imports transformers."""
