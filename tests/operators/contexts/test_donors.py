import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from forwhom.operators.contexts.donors import assign_donors
from forwhom.operators.digest import position
from forwhom.operators.schema import USERS


def donors(sizes, content=str):
    rows = [
        {"user_id": user, "user_hash": position(user), "history_size": size, "history_id": content(user)}
        for user, size in sizes.items()
    ]
    return dict(assign_donors(pl.LazyFrame(rows, USERS), "history").select("user_id", "donor_id").rows())


def test_the_donor_is_the_next_in_hash_order_among_histories_of_like_size():
    sizes = {f"u{number}": 3 if number % 2 else 100 + number for number in range(12)} | {"new": 0}
    expected = {}
    for parity in (0, 1):
        ring = sorted((f"u{number}" for number in range(parity, 12, 2)), key=position)
        expected |= dict(zip(ring, ring[1:] + ring[:1], strict=True))

    assert donors(sizes) == expected


@given(st.lists(st.integers(0, 300), max_size=30))
def test_everyone_with_a_history_gets_someone_else_with_one_in_any_row_order(listed):
    sizes = {f"u{number}": size for number, size in enumerate(listed)}
    holders = {user for user, size in sizes.items() if size}

    paired = donors(sizes)

    assert set(paired) == (holders if len(holders) > 1 else set())
    assert all(donor != user and donor in holders for user, donor in paired.items())
    assert paired == donors(dict(reversed(sizes.items())))


@given(st.integers(2, 40))
def test_a_new_user_changes_one_pairing(users):
    sizes = {f"u{number}": 5 for number in range(users)}

    before, after = donors(sizes), donors(sizes | {"new": 5})

    assert sum(before[user] != after[user] for user in before) == 1


def test_a_user_alone_at_their_size_borrows_from_the_nearest():
    assert donors({"alone": 8, "a": 1, "b": 1, "c": 12, "d": 12})["alone"] in ("c", "d")


@given(st.integers(2, 40), st.booleans())
def test_someone_with_the_same_history_is_no_donor(users, sizes_differ):
    def kind(user):
        return str(int(user) % 3)

    sizes = {str(number): 5 * 4 ** (number % 3) if sizes_differ else 5 for number in range(users)}

    paired = donors(sizes, kind)

    assert len(paired) == users
    assert all(kind(user) != kind(donor) for user, donor in paired.items())


def test_a_random_donor_shares_a_trait_as_often_as_chance_has_it():
    traits = {f"u{number}": ("tea", "a long black coffee")[number % 2] for number in range(400)}
    rows = [{"user_id": user, "user_hash": position(user), "persona": trait} for user, trait in traits.items()]

    paired = assign_donors(pl.LazyFrame(rows, USERS), "persona", at_random=True).select("user_id", "donor_id").rows()

    assert all(user != donor for user, donor in paired)
    assert 170 < sum(traits[user] == traits[donor] for user, donor in paired) < 230
