"""Speech to text: from audio of any length to requests for the engine, and from their tokens to a transcript."""
