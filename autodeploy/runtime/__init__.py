"""The executor. It is handed a `Program` and knows nothing of graphs or of transformers."""
