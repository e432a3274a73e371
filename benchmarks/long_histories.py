"""What histories of 250k tokens cost before any model: a run of `length` with two contexts and a control.

python benchmarks/long_histories.py USERS QUESTIONS_EACH
"""

import json
import resource
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import forwhom


def exchange(text):
    return [{"role": "user", "content": text}, {"role": "assistant", "content": "word " * 200}]


def main(users, each):
    ids = [{"user_id": user, "preference_id": topic} for user in range(users) for topic in range(13)]
    asked = {"right": "yes", "wrong": ["no"], "preference_id": 0}
    files = {
        "sessions": (row | {"turn": row["preference_id"], "messages": exchange(str(row))} for row in ids),
        "questions": (
            {"user_id": u, "id": n, "question": f"{u} {n}", **asked} for u in range(users) for n in range(each)
        ),
        "filler": ({"messages": exchange(f"chat {number}")} for number in range(1000)),
    }
    with TemporaryDirectory() as folder:
        for name, rows in files.items():
            Path(folder, f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        config = {
            "data": {"suite": {"format": "long_horizon", "path": folder, "lengths": [250_000]}},
            "models": {"longest": {"kind": "length"}},
            "contexts": ["history", "other_user", "reminder"],
            "mlflow": {"enabled": False},
        }
        start = time.perf_counter()
        results = forwhom.run(config | {"output": f"{folder}/run", "cache": f"{folder}/cache"})
        seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
        cpu, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
        print(f"{results.metrics['items'].to_list()} items, {seconds:.1f} s, {cpu:.1f} CPU s, peak {peak:.0f} MB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
