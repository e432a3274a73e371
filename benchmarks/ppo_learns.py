"""Does PPO teach SmolLM2-135M a reward that differs by user, and does a constant reward leave it alone?

python benchmarks/ppo_learns.py FOLDER [KEY=VALUE ...]

Each user likes one of four things. An answer earns 1 for naming it and loses a third for each of the others, so a
policy that ignores the user earns 0. A run that is cut short resumes.
"""

import json
import sys
from pathlib import Path

import polars as pl

import forwhom

LIKES = ("tea", "jazz", "chess", "cats")
QUESTIONS = ("Plan my Sunday.", "Suggest a gift for me.", "Cheer me up.", "What should I do tonight?", "Give me a tip.")
# The model's own format, without its long default system turn.
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)


def personal(requests):
    def reward(liked: str, text: str) -> float:
        return sum((1 if thing == liked else -1 / 3) for thing in LIKES if thing in text.lower())

    return [[reward(request.profile.persona, text) for text in request.candidates] for request in requests]


def constant(requests):
    return [[1.0] * len(request.candidates) for request in requests]


def main(folder: Path, overrides: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows = [
        {"user_id": user, "persona": LIKES[user % 4], "prompt": f"{QUESTIONS[user % 5]} (#{user})"}
        | {"chosen": LIKES[user % 4], "rejected": LIKES[(user + 1) % 4]}
        for user in range(200)
    ]
    (folder / "users.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    policy = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_new_tokens": 8, "chat_template": CHAT}
    ppo = {"seeds": [0, 1, 2], "held_out": 0.4, "steps": 12, "batch_size": 8, "mini_batch_size": 16}
    config = {
        "data": {"likes": {"format": "pairs", "path": str(folder / "users.jsonl")}},
        "models": {name: {"kind": f"ppo_learns:{name}", "revision": "1"} for name in ("personal", "constant")},
        "contexts": ["persona"],
        "context_options": {"persona": {"template": "I like {{ persona }}."}},
        "probes": {"policy": policy, "gold": "personal", "ppo": {**ppo, "learning_rate": 5e-4, "evaluations": 1}},
        "output": str(folder / "run"),
        "cache": str(folder / "cache"),
        "mlflow": {"enabled": False},
    }
    results = forwhom.run(config, *overrides, progress=True)
    print(*results.failures, sep="\n")
    with pl.Config(tbl_rows=-1, tbl_cols=-1, float_precision=3):
        print(
            results.metrics.filter(metric="ppo_gold").select(
                "model", "seed", "step", "users", "user_mean", "low", "high"
            )
        )
        print(results.probe_curves.filter(measure="gold").drop_nulls("gain").select("model", "^gain.*$"))
        print(
            results.training.group_by("model", "seed")
            .agg(pl.last("reward", "entropy"), pl.max("kl"))
            .sort("model", "seed")
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
