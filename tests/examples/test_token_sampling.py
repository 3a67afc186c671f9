import numpy as np
import pytest

pytest.importorskip("tokenizers")

from small_llama import ranked_chances
from token_sampling import Sampling, sample

DRAWS = 1000
# Ties lie at the top, and across the cuts that the settings below make.
LOGITS = np.array([0.5, 2, -1, 0.5, -np.inf, 2, 0.5, -3, 1, 0.25], "f4")


def draw(s, logits, settings, uniforms):
    rows = np.array([settings.row(len(logits), uniform) for uniform in uniforms])
    return sample(s, s.tensor(np.tile(logits, (len(rows), 1))), rows).get()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1},
        {"temperature": 0.3},
        {"temperature": 2, "top_k": 4},
        {"temperature": 2, "top_k": 10**30},
        {"temperature": 1, "top_p": 0.85},
        {"temperature": 1, "top_p": 1e-300},
        {"temperature": 3, "top_k": 5, "top_p": 0.6},
    ],
    ids=str,
)
def test_evenly_spread_draws_give_each_token_its_share(local, settings):
    tokens = draw(local, LOGITS, Sampling(**settings), (np.arange(DRAWS) + 0.5) / DRAWS)
    chances = ranked_chances(LOGITS, **settings)
    assert set(tokens) <= set(chances)
    wanted = [chances.get(token, 0) * DRAWS for token in range(len(LOGITS))]
    np.testing.assert_allclose(np.bincount(tokens, minlength=len(LOGITS)), wanted, atol=1)


def test_top_p_reaches_the_far_end_of_a_wide_nucleus_and_no_further(local):
    logits = np.random.default_rng(0).normal(0, 1, 20_000).astype("f4")
    kept = list(ranked_chances(logits, 1.5, top_p=0.95))
    assert len(kept) > 10_000
    tokens = draw(local, logits, Sampling(1.5, top_p=0.95), [0, np.nextafter(1, 0)])
    assert tokens.tolist() == [kept[0], kept[-1]]


def test_extreme_settings_and_logits_still_give_a_token(local):
    assert draw(local, LOGITS, Sampling(), [0.9]).tolist() == [1]
    assert draw(local, LOGITS, Sampling(5e-324), [0.4, 0.9]).tolist() == [1, 5]
    assert draw(local, LOGITS, Sampling(1e300), [np.nextafter(1, 0)]).tolist() == [7]
    assert 0 <= draw(local, LOGITS * np.nan, Sampling(1), [0.5])[0] < len(LOGITS)
