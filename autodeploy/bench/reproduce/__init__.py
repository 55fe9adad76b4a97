"""Measures the figures in docs/performance.md. `__main__` has the usage."""
