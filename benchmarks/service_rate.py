"""The HTTP service's rate with 64 clients, against a batch run's on the same items, and whether the scores agree.

    python benchmarks/service_rate.py TEXT
    python benchmarks/service_rate.py TEXT --history 300 --questions 4 --items 160

TEXT is that of scoring_speed.py. The model is SmolLM2-135M with a random head, unless --model names a reward model.
Each client sends one item, and the next when it has the reply. Neither side is charged for loading. The batch rate
counts only the seconds that its actor was busy; the service's is by the clients' clock, and they share its cores.
"""

import argparse
import asyncio
import json
import multiprocessing
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import numpy as np
import polars as pl

import forwhom


async def ask_all(url, items, clients):
    waiting, results, waits = iter(enumerate(items)), {}, []

    async def client():
        async with aiohttp.ClientSession(raise_for_status=True, timeout=aiohttp.ClientTimeout()) as session:
            for number, item in waiting:
                sent = time.perf_counter()
                async with session.post(f"{url}/score", json={"items": [item]}) as reply:
                    [results[number]] = (await reply.json())["results"]
                waits.append(time.perf_counter() - sent)

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return time.perf_counter() - start, np.median(waits), [results[number] for number in range(len(items))]


def run_clients(*arguments):
    return asyncio.run(ask_all(*arguments))


def prepare(args, folder):
    """The config, and its items as the service takes them."""
    from scoring_speed import SMOLLM, draw, load, read_text
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    if not args.model:
        load("cpu", tokenizer).save_pretrained(folder / "model")
        tokenizer.save_pretrained(folder / "model")
    workload = (args.items // args.questions, args.history, args.questions, 2, args.tokens)
    requests = draw(workload, read_text(args.text, tokenizer), tokenizer, np.random.default_rng(0))
    items = []
    with (folder / "pairs.jsonl").open("w") as file:
        for number, request in enumerate(requests):
            shared = {"prompt": request.prompt, "history": [entry["text"] for entry in request.profile.history]}
            row = dict(zip(("chosen", "rejected"), request.candidates, strict=True))
            print(json.dumps({"id": number, "user_id": number // args.questions, **shared, **row}), file=file)
            items.append({**shared, "responses": request.candidates})
    config = {
        "data": {"pairs": {"format": "pairs", "path": folder / "pairs.jsonl"}},
        "models": {"m": {"kind": "reward", "model": args.model or str(folder / "model"), "dtype": args.dtype}},
        "contexts": ["history" if args.history else "none"],
        "output": folder / "run",
        "cache": folder / "cache",
        "mlflow": {"enabled": False},
    }
    return config, items


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--items", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=30, help="the median of a response")
    parser.add_argument("--history", type=int, default=0, help="the median tokens of a history")
    parser.add_argument("--questions", type=int, default=1, help="for each user")
    args = parser.parse_args()

    with TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as elsewhere:
        config, items = prepare(args, Path(folder))
        run = forwhom.run(config)
        with forwhom.serve(config, port=0) as server:
            seconds, wait, results = elsewhere.apply(run_clients, (server.url, items, args.clients))
        batch = run.scores.sort(pl.col("item_id").cast(int), "candidate")
        usage = run.manifest.models["m"].usage
    assert set(batch["status"]) == {result["status"] for result in results} == {"ok"}
    difference = np.abs(np.concatenate([result["scores"] for result in results]) - batch["score"].to_numpy()).max()
    print(
        f"{len(items)} items: batch {len(items) / usage['seconds']:.2f}/s, service {len(items) / seconds:.2f}/s, "
        f"{usage['seconds'] / seconds:.0%}; median wait {wait:.2f} s; largest difference {difference:.1e}, "
        f"in scores with a deviation of {batch['score'].std():.2f}"
    )


if __name__ == "__main__":
    main()
