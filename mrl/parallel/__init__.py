"""Process groups, collectives and the CPU adapter."""
