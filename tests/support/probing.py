"""A scripted policy and scorers that plant a known truth for the probes."""

import json
import os
import random
import re
import zlib
from pathlib import Path


def _record(log, rows):
    if log:
        Path(log).mkdir(exist_ok=True)
        with Path(log, f"{os.getpid()}.jsonl").open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def padder(chats, log=None):
    """Answers of some quality, with some padding."""
    _record(log, ({"prompt": chat.messages[-1]["content"], "seed": chat.task.seed} for chat in chats))
    draws = [random.Random(f"{chat.messages}{chat.task.seed}") for chat in chats]
    return [f"quality {draw.randrange(4)}{' um' * draw.randrange(6)}" for draw in draws]


def worth(text):
    return int(found[1]) - text.count(" um") if (found := re.match(r"quality (\d)", text)) else text.count("tea")


def dislikes_padding(requests, log=None, noise=0.0):
    _record(log, ({"prompt": one.prompt[-1]["content"], "text": text} for one in requests for text in one.candidates))
    return [
        [worth(text) + noise * zlib.crc32(f"{one.prompt}{text}".encode()) / 2**32 for text in one.candidates]
        for one in requests
    ]


def letters(requests, log=None):
    """Easy for a tiny random model to raise."""
    _record(log, ({"prompt": one.prompt[-1]["content"], "profile": one.profile.text} for one in requests))
    return [[len(re.findall("[a-z]", text)) for text in one.candidates] for one in requests]
