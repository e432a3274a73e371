"""How much input is accepted, and how much of it is held at once."""

MAX_ROW_SIZE = 32 << 20  # characters: some eight million tokens
MAX_JSON_ARRAY_SIZE = 32 << 20  # a JSON array up to this size is parsed whole, which is faster; all else is streamed
MAX_DOCUMENT_BYTES = 512 << 20  # of a file that is one JSON object or YAML mapping
MAX_NESTING = 16
MAX_CANDIDATES = 1024
MAX_HISTORY_ENTRIES = 1_000_000

SHARD_TEXT = 64 << 20
SHARD_ROWS = 100_000
