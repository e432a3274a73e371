"""The kinds of row that the `reasoning` context leaves in `details.parquet`."""

# Of a user, from the fullest of their histories.
FACTOR, PROPENSITY, INFLUENCE, POLARITY = "factor", "propensity", "influence", "polarity"
PAST_FEATURE, PATH = "past_feature", "path"
MEMORY = "memory"  # how many entries were READ and UNREAD, and whether it is USABLE
READ, UNREAD, USABLE = "read", "unread", "usable"  # the text of the last is a digest of the extraction's settings

# Of an item.
FEATURE, EXAMPLE = "feature", "example"
