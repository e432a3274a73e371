"""Scripted simulated users, and a packed population."""

import json
import re

import pyarrow.parquet as pq

from forwhom.operators.personas.packed import CODEBOOK, Codebook
from support.speakers import text_of

REGIONS = ["north"] * 12 + ["south"] * 6 + ["west"] * 2
PEOPLE = [
    {"user_id": f"u{row}", "region": REGIONS[row % 20], "age": [20, 40, None][row // 20 % 3]} for row in range(600)
]


def _in_character(chat):
    text = text_of(chat)
    liked = found[1] if (found := re.search(r"likes (\w+)", text)) else None
    if rated := re.search(r"how much do I like reply (\w)", text):
        reply = re.search(rf"Reply {rated[1]}:\n(.*)", text)[1]
        if "garbled" in reply:
            return "hmm"
        # Whichever is shown first gets a point more, which only asking in both orders takes out.
        return f"Rating: {(7 if liked and liked in reply else 3) + (rated[1] == 'A')}"
    options = re.findall(r"^[A-Z]\. (.*)", text, re.MULTILINE)
    if options[0][0].isdigit():
        assert [option[0] for option in options] in (list("12345"), list("54321"))
        return [option.startswith("5" if liked == "tea" else "2") for option in options]
    return [3 if liked and liked in option else 1 for option in options]


def in_character(chats):
    """Rates a reply 7 if it has the drink that the persona likes, or else 3. Picks that drink at odds of 3 to 1."""
    return [_in_character(chat) for chat in chats]


def write_packed(folder, labels, records, files=1):
    (folder / "data").mkdir(parents=True)
    (folder / CODEBOOK).write_text(json.dumps({"columns": [{"id": id, "values": own} for id, own in labels.items()]}))
    (folder / "manifest.json").write_text("{}")
    for number in range(files):
        table = Codebook(labels).pack(records[number::files])
        pq.write_table(table, folder / "data" / f"{number}.parquet", compression="zstd", row_group_size=40)
    return str(folder)
