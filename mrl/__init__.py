"""Reinforcement learning for language models, on Megatron-Core."""
