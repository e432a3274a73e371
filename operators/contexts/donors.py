"""Whose persona and history the `other_user` control gives each user."""

import polars as pl

SIZES = {"persona": pl.col("persona").str.len_chars(), "history": pl.col("history_size")}
CONTENTS = {"persona": pl.col("persona").hash(), "history": pl.col("history_id").hash()}


def assign_donors(users: pl.LazyFrame, needs: str, at_random: bool = False) -> pl.DataFrame:
    """user_id, user_hash, donor_id and donor_hash for each user who has what the context needs, and a donor.

    The donor is the next user in hash order among those of like size, so a new user changes one pairing.
    Sizes within a factor of 1.41 are alike. Someone with the very same text is no control and is passed over.
    Where that leaves nobody, the donor is of the nearest size, the larger first.

    `at_random` heeds neither size nor text. Both go with a user's segments, which a donor then says nothing of.
    """
    size_class = (SIZES[needs].cast(pl.UInt64) ** 2).bitwise_leading_zeros().cast(pl.Int64)
    ring = (
        users.filter(SIZES[needs] > 0)
        .select("user_id", "user_hash", size_class=size_class, content=CONTENTS[needs])
        .with_columns(**{"size_class": pl.lit(0), "content": pl.col("user_id")} if at_random else {})
        .sort("user_hash", "user_id")
        .collect(engine="streaming")
    )
    classes = sorted(ring["size_class"].unique())
    paired = [ring.clear().with_columns(donor_id="user_id", donor_hash="user_hash")]
    for (own,), members in ring.group_by("size_class"):
        if members["content"].n_unique() > 1:
            donors = _next_with_other_content(members)
        elif others := [other for other in classes if other != own]:
            nearest = ring.filter(size_class=min(others, key=lambda other: abs(other - own)))
            donors = nearest[nearest["user_hash"].search_sorted(members["user_hash"]) % nearest.height]
        else:
            continue
        paired.append(members.with_columns(donor_id=donors["user_id"], donor_hash=donors["user_hash"]))
    return pl.concat(paired).drop("size_class", "content")


def _next_with_other_content(members: pl.DataFrame) -> pl.DataFrame:
    twice_round = pl.concat([members, members])
    next_differs = pl.col("content").shift(-1) != pl.col("content")
    donor = pl.when(next_differs).then(pl.col("user_id", "user_hash").shift(-1)).backward_fill()
    return twice_round.select(donor).head(members.height)
