"""Embed texts with a sentence-transformers model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from forwhom.operators.digest import digest
from forwhom.operators.engines.checkpoint import Checkpoint
from forwhom.operators.engines.request import Engine, Hardware, Reply, Request, Resources

TEXTS_AT_ONCE = 256


@dataclass(frozen=True)
class EmbeddingSpec:
    checkpoint: Checkpoint
    resources: Resources
    lasting: bool = True
    batches_at_once: int = 1

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def fingerprint(self) -> str:
        return digest("embeddings", self.checkpoint.revision)

    @property
    def revisions(self) -> Mapping[str, str]:
        return {self.name: self.checkpoint.revision}

    def batch_characters(self, on_gpu: bool) -> tuple[int, int]:
        return (1_000_000, 2_000_000) if on_gpu else (20_000, 200_000)

    def count_tokens(self, requests: Sequence[Request]) -> None:
        return None

    def build(self, hardware: Hardware) -> Engine:
        return EmbeddingEngine(self.checkpoint, hardware)


class EmbeddingEngine:
    """A request's one candidate is the text. Its reply's values are the embedding, as the model makes it."""

    tokens = generated = 0

    def __init__(self, checkpoint: Checkpoint, hardware: Hardware) -> None:
        import torch
        from sentence_transformers import SentenceTransformer

        torch.set_num_threads(hardware.threads)
        device = "cuda" if hardware.gpus else "cpu"
        self.model = SentenceTransformer(checkpoint.name, device=device, revision=checkpoint.pinned.get("revision"))
        checkpoint.check_unchanged()

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        for start in range(0, len(requests), TEXTS_AT_ONCE):
            texts = [request.candidates[0] for request in requests[start : start + TEXTS_AT_ONCE]]
            for index, vector in enumerate(self.model.encode(texts, show_progress_bar=False).tolist(), start):
                yield index, Reply(vector)
