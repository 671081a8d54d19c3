"""Embeds the paragraphs of a folder's text files with a model held in actors, and drains a node halfway.

    pip install sentence-transformers
    python examples/embed_folder.py [FOLDER]

The vectors must be those of a serial run. By default it reads this project's own manual.
"""

import sys
from concurrent.futures import wait
from pathlib import Path

import numpy as np

import leaselet

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 8


class Embedder:
    def __init__(self) -> None:
        self.batches = 0
        self._load()

    def embed(self, texts: list[str]) -> np.ndarray:
        self.batches += 1
        return self._model.encode(texts, normalize_embeddings=True, show_progress_bar=False)

    def report(self) -> tuple[str, int]:
        return leaselet.context().node, self.batches

    def _load(self) -> None:
        import torch
        from sentence_transformers import SentenceTransformer
        from transformers.utils import logging

        logging.disable_progress_bar()
        # Sums come out differently on more threads.
        torch.set_num_threads(1)
        self._model = SentenceTransformer(MODEL, device="cpu")

    # Only the count moves. The model is loaded again on the new node.

    def __getstate__(self) -> dict[str, int]:
        return {"batches": self.batches}

    def __setstate__(self, state: dict[str, int]) -> None:
        self.batches = state["batches"]
        self._load()


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[1] / "docs"
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".md", ".rst", ".txt") and path.is_file())
    texts = [part for path in files for part in path.read_text("utf-8-sig", "replace").split("\n\n") if part.strip()]
    if not texts:
        sys.exit(f"{folder} has no .md, .rst or .txt file with text in it.")
    batches = [texts[at : at + BATCH_SIZE] for at in range(0, len(texts), BATCH_SIZE)]
    print(f"{len(texts):,} paragraphs in {len(files)} files. First serially ...", flush=True)
    expected = np.concatenate(list(map(Embedder().embed, batches)))

    with leaselet.LocalCluster(nodes=3, cpus=1) as cluster, cluster.client() as client:
        embedders = [client.actor(Embedder) for _ in range(2)]
        nodes = [embedder.report().result()[0] for embedder in embedders]
        futures = [embedders[number % 2].embed(batch) for number, batch in enumerate(batches)]
        wait(futures[: len(futures) // 2 : 2])
        print(f"Draining {nodes[0]}, with {sum(not future.done() for future in futures)} batches to go.", flush=True)
        client.drain(nodes[0], deadline="1m")
        vectors = np.concatenate([future.result() for future in futures])
        reports = [embedder.report().result() for embedder in embedders]
    for before, (after, count) in zip(nodes, reports, strict=True):
        print(f"The actor that began on {before} ended on {after}, having embedded {count} batches.")
    if not np.array_equal(vectors, expected) or sum(count for _, count in reports) != len(batches):
        sys.exit("The vectors differ, or a batch was not embedded just once.")
    print(f"All {len(vectors):,} vectors are the same as the serial run's, bit for bit.")


if __name__ == "__main__":
    main()
