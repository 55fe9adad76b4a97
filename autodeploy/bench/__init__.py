"""Benchmarks of this engine and of others. docs/bench.md describes the commands and the plug-in protocol."""
