"""Engines: token ids in, sampled tokens and their log-probs out."""
