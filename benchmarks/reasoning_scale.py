"""What the `reasoning` context costs beside its model: python -m benchmarks.reasoning_scale USERS [USERS ...]

A model that answers at once stands in, so the time is that of building requests, the cache and replaying rounds.
"""

import json
import resource
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from zlib import crc32

import forwhom

ENTRIES = 50


def instant(chats):
    def reply(text, labels):
        number = crc32(text.encode())
        return labels[number % len(labels)] if labels else "\n".join(f"- a{number % 97} {part}" for part in "vwxyz")

    return [reply(chat.messages[0]["content"], chat.task.labels) for chat in chats]


def measure(users, folder):
    with (folder / "lamp.jsonl").open("w") as file:
        for user in range(users):
            profile = [{"text": f"{user} {at} " + "word " * 60, "score": at % 5 + 1} for at in range(ENTRIES)]
            print(json.dumps({"id": user, "input": f"review: {user}", "output": 3, "profile": profile}), file=file)
    started = time.perf_counter()
    results = forwhom.run(
        {
            "data": {"lamp": {"format": "lamp", "task": 3, "path": str(folder / "lamp.jsonl")}},
            "models": {"longest": {"kind": "length"}},
            "contexts": ["reasoning"],
            "context_options": {"reasoning": {"engine": "benchmarks.reasoning_scale:instant"}},
            "output": str(folder / "run"),
            "cache": str(folder / "cache"),
            "mlflow": {"enabled": False},
        }
    )
    requests = results.manifest.context_usage["reasoning"]["requests"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{users} users, {requests:,.0f} requests: {time.perf_counter() - started:.0f} s, driver's peak {peak} MB")


if __name__ == "__main__":
    for count in sys.argv[1:]:
        with TemporaryDirectory() as scratch:
            measure(int(count), Path(scratch))
