"""A whole sweep from a cold start, 4 models x 3 contexts, against peers that do the same scoring; and its next night.

    python benchmarks/whole_job.py TEXT FOLDER --users 24 --peers vllm sorted
    python benchmarks/whole_job.py TEXT FOLDER --users 240 --next-night

Each user has a history of about 900 tokens and one pair, as in Personalized RewardBench. The models are SmolLM2-135M
with four random heads. `forwhom run` is timed from its start to its report and MLflow run. A peer is handed the
finished chats, and only loads each model and scores them: in one process, or for vLLM, which does not free a model,
in one for each.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from peers import PEERS, difference
from scoring_speed import SMOLLM, draw, read_text
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import forwhom

MODELS = [f"model-{number}" for number in range(4)]
FORWHOM = Path(sys.executable).with_name("forwhom")
SCORE = """
import json, sys
import numpy as np
from peers import PEERS
peer, chats, *models = sys.argv[1:]
for model in models:
    np.save(f"{model}-{peer}.npy", PEERS[peer](model)(json.load(open(chats))))
"""


def record(requests, file):
    """A plug-in that saves the chats that a model is shown, and gives each its number as its score."""
    from peers import chats_of

    saved = json.loads(Path(file).read_text()) if Path(file).exists() else []
    numbers = iter(range(len(saved), 1 << 30))
    Path(file).write_text(json.dumps(saved + chats_of(requests)))
    return [[next(numbers) for _ in request.candidates] for request in requests]


def save_model(folder, seed, tokenizer, dtype):
    torch.manual_seed(seed)
    model = AutoModelForSequenceClassification.from_pretrained(SMOLLM, num_labels=1, dtype=dtype)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def timed(*command, cwd):
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), cwd=cwd, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--users", type=int, default=24)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[])
    parser.add_argument("--next-night", action="store_true")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    folder = args.folder.absolute()
    folder.mkdir(parents=True)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    rng = np.random.default_rng(args.seed)
    with (folder / "pairs.jsonl").open("w") as file:
        for user, one in enumerate(draw((args.users, 900, 1, 2, 130), read_text(args.text, tokenizer), tokenizer, rng)):
            row = {"user_id": user, "prompt": one.prompt, "history": [entry["text"] for entry in one.profile.history]}
            print(json.dumps(row | dict(zip(("chosen", "rejected"), one.candidates, strict=True))), file=file)
    for seed, name in enumerate(MODELS):
        save_model(folder / name, seed, tokenizer, args.dtype)
    config = {
        "data": {"pairs": {"format": "pairs", "path": str(folder / "pairs.jsonl")}},
        "models": {name: {"kind": "reward", "model": str(folder / name)} for name in MODELS},
        "contexts": ["none", "history", "other_user"],
    }
    (folder / "sweep.yaml").write_text(json.dumps(config))

    first = timed(FORWHOM, "run", "sweep.yaml", "output=first", cwd=folder)
    results = forwhom.load(folder / "first")
    scoring = sum(model.usage["seconds"] for model in results.manifest.models.values())
    print(f"forwhom: {first:.0f} s, of which the engines scored for {scoring:.0f} s", flush=True)
    if args.peers:
        compare(config, folder, results, first, args.peers)
    if args.next_night:  # last, since it replaces a model
        save_model(folder / MODELS[0], len(MODELS), tokenizer, args.dtype)
        second = timed(FORWHOM, "run", "sweep.yaml", "output=second", cwd=folder)
        print(f"The next night, with one model changed: {second:.0f} s, {second / first:.0%} of the first", flush=True)


def compare(config, folder, results, ours, peers):
    recorder = {"kind": "whole_job:record", "options": {"file": str(folder / "chats.json")}}
    places = {"output": str(folder / "chats"), "mlflow": {"enabled": False}}
    numbers = forwhom.run(config | places | {"models": {"record": recorder}}).scores
    key = ["context", "item_id", "candidate"]
    order = numbers.sort(key)["score"].cast(int).to_numpy()
    scores = np.concatenate([results.scores.filter(model=name).sort(key)["score"] for name in MODELS])
    for peer in peers:
        turns = [[folder / name] for name in MODELS] if peer == "vllm" else [[folder / name for name in MODELS]]
        command = (sys.executable, "-c", SCORE, peer, folder / "chats.json")
        seconds = sum(timed(*command, *models, cwd=Path(__file__).parent) for models in turns)
        theirs = np.concatenate([np.load(folder / f"{name}-{peer}.npy")[order] for name in MODELS])
        print(
            f"{peer}: {seconds:.0f} s, {seconds / ours:.2f}x, difference {difference(scores, theirs):.3f}", flush=True
        )


if __name__ == "__main__":
    main()
