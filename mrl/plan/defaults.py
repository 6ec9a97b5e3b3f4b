"""Sizes that are fixed in modules which import torch. tests/plan/test_state.py holds each to its source."""

LOGIT_CHUNK_ELEMENTS = {"cuda": 2**28, "cpu": 2**24}
OPTIMIZER_SLICE_ELEMENTS = 2**25
COLOCATED_MEMORY_FRACTION = 0.75
CPU_ENGINE_TOKENS = 16384
