"""The RL loop, and what it saves and shows."""
