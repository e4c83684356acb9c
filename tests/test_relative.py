import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.stats import ortho_group, spearmanr, zscore

import relalign as ra
from relalign.errors import InputError
from relalign.relative import PAPER_METHOD, Method, Scorer

SQUARE = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]])
ANCHORS = np.arange(20)


def clouds(seed):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=(200, 5))
    return rng, a, np.tanh(a @ rng.normal(size=(5, 7)))


def test_score_of_a_case_worked_out_by_hand():
    # Rows (1, 0) and (1, 1), and so on, are 45 degrees apart.
    assert ra.alignment_score(SQUARE, SQUARE[:, :1], [0, 1]) == pytest.approx(2**-0.5)
    # With anchors 0, 1, 2 the rows meet at cosines 2/sqrt(6) and 1/sqrt(3), twice each.
    assert ra.alignment_score(SQUARE, SQUARE[:, :1], [0, 1, 2]) == pytest.approx((2 / 6**0.5 + 3**-0.5) / 2)


def test_embedding_and_metrics_match_scipy():
    _, a, b = clouds(0)
    r1, r2 = (1 - cdist(zscore(z), zscore(z)[ANCHORS], "cosine") for z in (a, b))
    np.testing.assert_allclose(ra.relative_embedding(a, ANCHORS), r1, atol=1e-12)
    np.testing.assert_allclose(ra.relative_embedding(a, ANCHORS, standardize=True), zscore(r1), atol=1e-12)
    expected = {
        "cosine": 1 - cdist(r1, r2, "cosine").diagonal().mean(),
        "rank": np.mean([spearmanr(x, y).statistic for x, y in zip(r1, r2, strict=True)]),
        "top1": np.mean(r1.argmax(1) == r2.argmax(1)),
    }
    for metric, value in expected.items():
        assert ra.alignment_score(a, b, ANCHORS, metric=metric) == pytest.approx(value)


@pytest.mark.parametrize("seed", range(5))
def test_score_is_symmetric_and_ignores_units_order_and_constants(seed):
    rng, a, b = clouds(seed)
    scales = rng.choice([-1, 1], 5) * 10 ** rng.uniform(-6, 6, 5)
    changed = np.c_[((a + rng.normal(size=5)) * scales)[:, rng.permutation(5)], np.full(200, 0.1)]
    assert ra.alignment_score(b, changed, ANCHORS) == pytest.approx(ra.alignment_score(a, b, ANCHORS))


@pytest.mark.parametrize("seed", range(5))
def test_rotation_is_ignored_for_a_white_cloud_but_not_for_a_flat_one(seed):
    _, a, _ = clouds(seed)
    white, turn = np.linalg.qr(a - a.mean(0))[0], ortho_group.rvs(5, random_state=seed)
    assert ra.alignment_score(white, white @ turn, ANCHORS) == pytest.approx(1)
    flat = white * [10, 1, 1, 1, 1]
    assert ra.alignment_score(flat, flat @ turn, ANCHORS) < 0.9


@pytest.mark.parametrize("metric", ["cosine", "rank"])
def test_a_constant_space_scores_zero_not_nan(metric):
    assert ra.alignment_score(np.full((200, 3), 0.1), clouds(0)[1], ANCHORS, metric=metric) == 0


def test_tensors_stay_tensors_and_keep_their_gradient():
    z = torch.tensor(clouds(0)[1][:8], requires_grad=True)
    assert torch.autograd.gradcheck(lambda z: ra.relative_embedding(z, torch.tensor([0, 3])), z)


@pytest.mark.parametrize(
    ("other", "anchors", "message"),
    [
        (SQUARE[:3], [0], "4 rows and z2 has 3"),
        (SQUARE * [1, np.nan], [0], "NaN or an infinity in row 0"),
        (SQUARE, [4], "from 0 to 3"),
        (SQUARE, 2, "list of row indices"),
        (SQUARE[0], [0], "samples, features"),
    ],
)
def test_bad_input_is_named(other, anchors, message):
    with pytest.raises(InputError, match=message):
        ra.alignment_score(SQUARE, other, anchors)


@pytest.mark.parametrize("scale", [1e-30, 1e19, 1e30])
def test_float32_gives_the_same_embedding_at_any_scale(scale):
    z = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    scaled = ra.relative_embedding(z * np.float32(scale), range(5))
    np.testing.assert_allclose(scaled, ra.relative_embedding(z, range(5)), atol=1e-5)


def test_units_that_differ_only_in_their_last_bit_count_as_constant():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(100, 3))
    a, b = (np.c_[z, 1 - 2.0**-24 * rng.integers(2, size=(100, 8))].astype(np.float32) for _ in range(2))
    scorer = Scorer(PAPER_METHOD, z[:, None], None, 10)
    assert [ra.alignment_score(a, b, range(10)), scorer(a, b), scorer(a)] == pytest.approx([1, 1, 1])


def test_a_scorer_gives_the_papers_score_and_nan_for_a_diverged_run():
    _, a, b = clouds(0)
    scorer = Scorer(PAPER_METHOD, a[:, None], None, ANCHORS)
    expected = ra.alignment_score(a, b, ANCHORS)
    assert scorer(b) == pytest.approx(expected)
    np.testing.assert_allclose(scorer.matrix([a, b]), [[1, expected], [expected, 1]])
    assert np.isnan(scorer(b * np.inf))


def test_the_future_cannot_be_the_reference_of_latents_that_lack_it():
    with pytest.raises(InputError, match="hold no future windows"):
        Scorer(Method(reference="future"), SQUARE[:, None], None, 2)
