import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

from forwhom.operators.factorized.population import Choices, learn, marginal_loss
from forwhom.operators.factorized.posterior import Answers, likeliest_tastes
from forwhom.operators.factorized.questions import information, tastes_in_order, tastes_when_chosen
from support import tastes

SEEDS, SIZES = st.integers(0, 2**32), st.lists(st.integers(1, 12), min_size=1, max_size=4)


def answers(seed, sizes, rank=3, scale=1.0):
    rng, user = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    return Answers(user, scale * rng.normal(size=len(user)), scale * rng.normal(size=(len(user), rank)))


def one_taste(offsets, loadings):
    def loss(taste):
        return taste @ taste / 2 - special.log_expit(offsets + loadings @ taste).sum()

    return optimize.minimize(loss, np.zeros(loadings.shape[1]), jac="3-point", tol=1e-9).x


@settings(max_examples=25)
@given(SEEDS, SIZES, st.sampled_from([0.1, 1, 30]))
def test_each_users_taste_is_what_a_general_optimizer_finds(seed, sizes, scale):
    pool = answers(seed, sizes, scale=scale)
    expected = [one_taste(pool.offsets[pool.user == u], pool.loadings[pool.user == u]) for u in range(len(sizes))]
    np.testing.assert_allclose(likeliest_tastes(pool), expected, atol=1e-4)


def test_the_marginal_likelihood_is_near_the_integral_and_has_the_gradient_that_it_claims():
    pool, grid = answers(0, [30], rank=1), np.linspace(-8, 8, 4001)
    likelihood = special.expit(pool.offsets[:, None] + pool.loadings * grid).prod(0)
    exact = -np.log(np.trapezoid(likelihood * stats.norm.pdf(grid), grid))
    assert marginal_loss(pool, likeliest_tastes(pool))[0] == pytest.approx(exact, abs=0.03)

    def at(flat):
        moved = Answers(pool.user, flat.reshape(-1, 4)[:, 0], flat.reshape(-1, 4)[:, 1:])
        return marginal_loss(moved, likeliest_tastes(moved))

    pool = answers(1, [1, 4, 7])
    flat = np.column_stack([pool.offsets, pool.loadings]).ravel()
    numeric = [(at(flat + step)[0] - at(flat - step)[0]) / 2e-3 for step in 1e-3 * np.eye(len(flat))]
    np.testing.assert_allclose(at(flat)[1].ravel(), numeric, atol=1e-4)


@pytest.mark.parametrize(("logit", "variance"), [(0, 0.5), (0, 10), (2, 4), (-5, 30), (6, 1), (1, 0)])
def test_a_questions_worth_is_about_the_mutual_information(logit, variance):
    agreeing = special.expit(logit + variance**0.5 * stats.norm.ppf(np.linspace(0, 1, 2002)[1:-1]))
    exact = (stats.bernoulli.entropy(agreeing.mean()) - stats.bernoulli.entropy(agreeing).mean()) / np.log(2)
    assert information(np.array(logit), np.array(variance)) == pytest.approx(exact, abs=0.05)


@settings(max_examples=15)
@given(SEEDS, SIZES)
def test_questions_are_chosen_as_in_an_interview_where_answers_come_only_when_asked(seed, sizes):
    pool, steps = answers(seed, sizes), [0, 2, 5]
    found = tastes_when_chosen(pool, steps)
    for user in range(len(sizes)):
        rows = np.column_stack([pool.offsets, pool.loadings])[pool.user == user]
        unanswered, asked, taste = rows * np.sign(rows[:, :1]), [], np.zeros(3)
        for step in range(6):
            if step in steps:
                np.testing.assert_allclose(found[steps.index(step)][user], taste, atol=1e-4)
            if left := [row for row in range(len(rows)) if row not in asked]:
                logits, loadings = unanswered[:, 0] + unanswered[:, 1:] @ taste, unanswered[:, 1:]
                precision = np.eye(3) + loadings[asked].T * stats.logistic.pdf(logits[asked]) @ loadings[asked]
                worth = information(logits, np.diag(loadings @ np.linalg.solve(precision, loadings.T)))
                asked.append(max(left, key=worth.__getitem__))
                taste = one_taste(rows[asked, 0], rows[asked, 1:])


def test_questions_in_a_given_order_use_no_more_answers_than_the_step():
    pool = answers(0, [2, 6])
    none, three = tastes_in_order(pool, -np.arange(8.0), [0, 3])
    assert not none.any()
    expected = [one_taste(pool.offsets[rows], pool.loadings[rows]) for rows in (slice(0, 2), slice(5, 8))]
    np.testing.assert_allclose(three, expected, atol=1e-4)


def learnt(differences, scorers):
    users, questions, width = differences.shape
    user, prompt = np.divmod(np.arange(users * questions, dtype=np.uint64), np.uint64(questions))
    return learn(Choices(user, prompt, differences.reshape(-1, width)), scorers, rank=5, components=64)


def accuracies(population, differences):
    """Pooled, then after ten chosen questions of 200, ten random ones, and another user's ten chosen ones."""
    pool, items = (
        population.answers(np.repeat(np.arange(len(part)), part.shape[1]), part.reshape(-1, part.shape[2]))
        for part in np.split(differences, [200], axis=1)
    )
    pooled, chosen = tastes_when_chosen(pool, [0, 10])
    [random] = tastes_in_order(pool, pool.places, [10])
    return [(items.logits(each) > 0).mean() for each in (pooled, chosen, random, np.roll(chosen, 1, axis=0))]


@pytest.mark.parametrize("hidden", [False, True], ids=["known bases", "learned bases"])
def test_ten_chosen_questions_close_three_quarters_of_the_gap_for_unseen_users(hidden):
    truth = tastes.simulate(0, users=300, questions=260)
    pairs = tastes.hide(truth.pairs, np.random.default_rng(0)) if hidden else truth.pairs
    differences = pairs[:, :, 0] - pairs[:, :, 1]
    population = learnt(differences[:100, :150], scorers=0 if hidden else 5)
    pooled, chosen, random, swapped = accuracies(population, differences[100:])
    best, mean = (truth.accuracy(each, slice(200, None))[100:].mean() for each in (truth.weights, truth.mean))
    assert pooled == pytest.approx(mean, abs=0.015)
    assert (chosen - pooled) / (best - pooled) >= 0.75
    assert 0.5 < (random - pooled) / (best - pooled) < 0.7
    assert swapped < pooled


def test_the_population_is_recovered_whatever_the_scores_units():
    truth, units = tastes.simulate(1, users=150, questions=60), np.array([1e-4, 1, 1, 10, 1e5])
    weights = learnt(truth.differences * units, scorers=5).weights * units[:, None]
    np.testing.assert_allclose(weights[:, 0], truth.weights.mean(0), atol=0.25)
    np.testing.assert_allclose(weights[:, 1:] @ weights[:, 1:].T, np.cov(truth.weights.T), atol=1.2)


@pytest.mark.parametrize("scorers", [0, 1, 3])
def test_features_that_never_differ_get_no_weight(scorers):
    np.testing.assert_allclose(learnt(np.zeros((4, 6, 3)), scorers).weights, 0, atol=1e-12)


def test_answers_that_are_noise_get_a_narrow_prior_and_teach_nothing():
    noise = np.random.default_rng(0).normal(size=(80, 260, 32))
    population = learnt(noise[:40, :30], scorers=0)
    assert population.embedding_prior == 0.1
    np.testing.assert_allclose(accuracies(population, noise[40:]), 0.5, atol=0.03)
