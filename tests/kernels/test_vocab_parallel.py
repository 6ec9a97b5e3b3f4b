"""test_triton.py runs this file again in Triton's interpreter."""

import tempfile

import torch
import torch.distributed as dist

from mrl_kernels import linear_logprobs
from tests.kernels.test_values import assert_close, definition, inputs, outputs_and_gradients

RANKS, SHARD = 2, 64


def check_rank(rank, store, vocabs):
    dist.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=RANKS)
    for vocab in vocabs:
        hidden, weight, *rest = (x.cpu() for x in inputs(6, vocab))
        *expected, d_weight = outputs_and_gradients(definition, hidden.double(), weight.double(), *rest, 0.7)

        def shard(whole, vocab=vocab):
            return torch.nn.functional.pad(whole, (0, 0, 0, RANKS * SHARD - vocab)).chunk(RANKS)[rank]

        def sharded(*arguments, vocab=vocab):
            return linear_logprobs(*arguments, group=dist.group.WORLD, vocab_size=vocab)

        assert_close(
            outputs_and_gradients(sharded, hidden, shard(weight), *rest, 0.7), [*expected, shard(d_weight)], 1e-5
        )
    dist.barrier()


def test_whole_ragged_and_empty_shards_match_the_definition(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as store:
        torch.multiprocessing.spawn(check_rank, (store, [128, 101, 50]), RANKS)
