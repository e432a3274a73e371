"""The kinds of row that the `reasoning` context leaves in `details.parquet`."""

# Of a user, from the fullest of their histories.
FACTOR, PROPENSITY, INFLUENCE, POLARITY = "factor", "propensity", "influence", "polarity"
PAST_FEATURE, PATH = "past_feature", "path"
MEMORY = "memory"  # how many entries were READ, and how many were UNREAD
READ, UNREAD = "read", "unread"

# Of an item.
FEATURE, EXAMPLE = "feature", "example"
