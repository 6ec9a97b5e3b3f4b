"""Sharded Megatron models: building, the weight map, packing and attention."""
