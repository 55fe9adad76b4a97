"""An OpenAI-compatible server over an `LLM`. docs/serving.md describes it."""
