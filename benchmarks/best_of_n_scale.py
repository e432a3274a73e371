"""How a Best-of-16 probe's time and memory grow, apart from its models.

python benchmarks/best_of_n_scale.py FOLDER ITEMS
"""

import json
import random
import resource
import sys
import time
from pathlib import Path

import forwhom


def main(folder: Path, items: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    draw = random.Random(0)
    with (folder / "data.jsonl").open("w") as file:
        for item in range(items):
            row = {"id": item, "user_id": item // 10, "prompt": f"question {item}", "chosen": "a", "rejected": "bb"}
            print(json.dumps({**row, "samples": ["word " * draw.randrange(1, 80) for _ in range(16)]}), file=file)
    config = {
        "data": {"mine": {"format": "pairs", "path": str(folder / "data.jsonl")}},
        "models": {name: {"kind": "length"} for name in "abc"},
        "probes": {"gold": "a", "best_of_n": {"samples": str(folder / "data.jsonl")}},
        "output": str(folder / "run"),
        "cache": str(folder / "cache"),
        "mlflow": {"enabled": False},
    }
    started = time.process_time()
    forwhom.run(config)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{items:,} items: {time.process_time() - started:.1f} CPU seconds, {peak:.2f} GB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
