from itertools import combinations
from statistics import fmean

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forwhom.operators.errors import InputError
from forwhom.operators.probes.best_of_n import doublings, expected_best, first_k_winners
from forwhom.operators.probes.sampling import given_pools, stage_samples
from forwhom.operators.probes.settings import BestOfN
from support.jobs import write_rows


def brute_force(proxy, gold, k):
    def pick(subset):
        return fmean(gold[at] for at in subset if proxy[at] == max(proxy[other] for other in subset))

    return fmean(map(pick, combinations(range(len(proxy)), k)))


@given(st.lists(st.tuples(st.integers(0, 3), st.floats(-5, 5)), min_size=1, max_size=8))
def test_the_curve_is_the_mean_over_all_subsets_with_ties_shared(pool):
    proxy, gold = zip(*pool, strict=True)
    expected = [brute_force(proxy, gold, k) for k in range(1, len(pool) + 1)]
    assert expected_best(proxy, gold, len(pool)) == pytest.approx(expected, abs=1e-12)
    assert (expected_best(proxy, gold, len(pool)) <= expected_best(gold, gold, len(pool)) + 1e-12).all()


def test_a_large_pool_has_the_known_order_statistics():
    """The highest of k from 1 to n has the mean k (n + 1) / (k + 1)."""
    values = range(1, 1201)
    assert expected_best(values, values, 40) == pytest.approx([k * 1201 / (k + 1) for k in range(1, 41)])


def test_the_first_k_rule():
    assert doublings(16) == [1, 2, 4, 8, 16]
    assert doublings(6) == [1, 2, 4, 6]
    assert first_k_winners([1, 1, 0, 3, 3, 4, 9], 6) == [0, 0, 3, 5]


def pools_of(tmp_path, path, **settings):
    stage_samples(BestOfN(samples=str(path), **settings), tmp_path / "staged")
    prompts = [[{"role": "user", "content": text}] for text in ("why", "why", "how")]
    items = pl.LazyFrame({"item_id": ["1", "2", "3"], "user_id": ["a", "b", "a"], "prompt": prompts})
    return dict(given_pools(items, pl.scan_parquet(tmp_path / "staged")).select("item_id", "texts").rows())


@pytest.mark.parametrize(
    ("rows", "pools"),
    [
        ([{"id": 1, "samples": ["x", ""]}, {"id": 9, "samples": ["y"]}], {"1": ["x", ""]}),
        ([{"id": "3", "response": text} for text in "zxy"], {"3": ["z", "x", "y"]}),
        ([{"user_id": "b", "prompt": "why", "samples": ["x", "y"]}], {"2": ["x", "y"]}),
        ([{"prompt": "why", "samples": ["x", "y"]}], {"1": ["x", "y"], "2": ["x", "y"]}),
    ],
)
def test_the_users_own_samples_find_their_items(tmp_path, rows, pools):
    assert pools_of(tmp_path, write_rows(tmp_path / "samples.jsonl", rows)) == pools


def test_samples_as_a_spreadsheet_saves_them(tmp_path):
    (tmp_path / "s.csv").write_text('ID,Answers\r\n1,"[""x"", ""y""]"\r\n1,z\r\n', encoding="utf-8-sig")
    assert pools_of(tmp_path, tmp_path / "s.csv", columns={"samples": "Answers"}) == {"1": ["x", "y", "z"]}


@pytest.mark.parametrize(
    ("row", "message"), [({"samples": ["x"]}, "which item"), ({"id": 1, "texts": ["x"]}, "no column 'samples'")]
)
def test_samples_without_an_item_or_a_text_are_refused(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        pools_of(tmp_path, write_rows(tmp_path / "samples.jsonl", [row]))
