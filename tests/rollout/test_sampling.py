import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from mrl.rollout.sampling import draw
from mrl.rollout.stopping import stop_across
from mrl.types import Sampling
from tests.support.tiny import make_tokenizer

DRAWS = 200_000


@pytest.mark.parametrize(
    ("vocab", "top_k", "top_p"),
    [(50, None, 1.0), (50, 7, 1.0), (50, 99, 0.8), (50, 7, 0.6), (5000, None, 0.3), (5000, None, 0.99)],
)
def test_the_distribution_is_hugging_faces(vocab, top_k, top_p):
    logits = torch.randn(2, vocab, generator=torch.Generator().manual_seed(0)) * 1.5
    expected = logits
    for warper in TemperatureLogitsWarper(0.8), TopKLogitsWarper(top_k or vocab), TopPLogitsWarper(top_p):
        expected = warper(None, expected)
    evenly_spread = (torch.arange(DRAWS, dtype=torch.float64) / DRAWS).expand(2, -1)
    tokens, _ = draw(logits, evenly_spread, Sampling(1, 0.8, top_k, top_p))
    for row, probs in zip(tokens, expected.softmax(-1), strict=True):
        assert (probs[row] > 0).all()
        assert (row.bincount(minlength=vocab) / DRAWS - probs).abs().max() < 2 / DRAWS


def test_a_stop_string_is_found_across_two_requests():
    tokenizer = make_tokenizer()

    def cut(before, new):
        return stop_across(*(tokenizer.encode(text) for text in (before, new)), ["\n\nQ:"], tokenizer)

    assert [cut("It is 4.\n\n", "Q: 3+4?"), cut("4\n", "\nQ:a"), cut("4\n\n", "So Q:"), cut("\n\nQ:", "a")] == [
        2,
        3,
        None,
        None,
    ]


@pytest.mark.parametrize("vocab", [5, 96, 131, 1024])
def test_a_token_is_where_the_running_sum_reaches_its_uniform(vocab):
    torch.manual_seed(vocab)
    logits = (3 * torch.randn(7, vocab)).masked_fill(torch.rand(7, vocab) < 0.3, -torch.inf)
    logits[:, 2], logits[:, -1] = 0, -torch.inf
    uniforms = torch.cat([torch.rand(7, 50), torch.zeros(7, 1)], 1).double()
    tokens, logprobs = draw(logits, uniforms, Sampling(1))
    expected = logits.double().log_softmax(1)
    assert tokens[:, :50].equal(torch.searchsorted(expected.exp().cumsum(1), 1 - uniforms[:, :50]))
    assert logprobs.isfinite().all()
    torch.testing.assert_close(logprobs, expected.gather(1, tokens).float())
