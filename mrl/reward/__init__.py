"""Rewards: one module per kind, and their weighted sum."""
