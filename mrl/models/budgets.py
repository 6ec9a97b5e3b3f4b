"""How much is worked on at once. Imports no torch, so that the planner can ask."""

# A CPU is as fast on small micro-batches, and they hold fewer activations.
MICRO_BATCH_TOKENS = {"cuda": 8192, "cpu": 896}
# Without a backward pass no activations are kept, and a larger pack shares more.
FORWARD_TOKENS = {"cuda": 16384, "cpu": 2048}
# GPU attention gathers each sequence's keys whole, so their total is bounded too, at this many budgets.
KEY_BUDGETS = 16
SLICE_ELEMENTS = 2**25  # of an offloaded optimizer's tensors, on the device at once
PACKED_BYTES = 2**30  # of the weights that a CPU keeps a second time while it decodes
BLOCK_SCORES, FEWEST_BLOCK_QUERIES, MOST_BLOCK_QUERIES = 2**19, 64, 128


def training_budget(given: int | None, device: str, cp: int, longest_prompt: int) -> int:
    """For the context-parallel ranks together. Left to itself, it lets responses share even a long prompt."""
    return given * cp if given else max(MICRO_BATCH_TOKENS[device] * cp, 2 * longest_prompt)


def forward_budget(given: int | None, device: str, longest: int) -> int:
    return given or max(FORWARD_TOKENS[device], 2 * longest)


def attention_block(keys: int) -> int:
    """The queries of a block, so that its scores stay in a CPU's cache."""
    return min(max(BLOCK_SCORES // max(keys, 1), FEWEST_BLOCK_QUERIES), MOST_BLOCK_QUERIES)
