"""Speculative decoding: a drafter guesses a sequence's next tokens, and one step of the model checks them all."""
