"""Ranking a target's gallery with torchreid's test options, and reporting and drawing the result."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torchreid
from PIL import Image, ImageOps

from cmae_reid import evaluate
from cmae_reid.arrays import iterate_chunks
from cmae_reid.data.images import read_image
from cmae_reid.metrics import Scores, evaluate_distances, summarise_metrics
from cmae_reid.serialization.atomic_write import translate_write_errors, write_file
from cmae_reid_torchreid.loaders import get_original_path
from cmae_reid_torchreid.reranking import BLOCK, MIN_BLOCK_ROWS, Reranking, compute_squared_distances

MATCH, MISS, QUERY = (22, 130, 70), (200, 50, 50), (0, 0, 0)
BORDER_WIDTH, GAP = 4, 8
SINGLE_SHOT_RANKS = 50


@dataclass(frozen=True)
class SplitFeatures:
    """The queries or the gallery of a target, compared by Euclidean distance between `features`."""

    features: np.ndarray
    paths: list[str]
    pids: np.ndarray
    camids: np.ndarray


class Ranking:
    """The distances from each query to the gallery. They are never all held at once."""

    def __init__(self, query: SplitFeatures, gallery: SplitFeatures, rerank: bool = False) -> None:
        self.query, self.gallery = query, gallery
        self._reranking = Reranking(query.features, gallery.features) if rerank else None

    def _iterate_blocks(self, queries: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield blocks of the indices `queries`, each with its distances to the gallery."""
        width = len(self.gallery.features)
        for part in iterate_chunks(len(queries), width, max(BLOCK, MIN_BLOCK_ROWS * width)):
            block = queries[part]
            if self._reranking:
                yield block, self._reranking.compute_distances(block)
            else:
                yield block, compute_squared_distances(self.query.features[block], self.gallery.features)

    def _get_labels(self, queries: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        return self.query.pids[queries], self.gallery.pids, self.query.camids[queries], self.gallery.camids

    def compute_scores(self, single_shot: bool = False) -> Scores:
        """Return the scores. `single_shot` selects CUHK03's CMC, over galleries with one random image per person."""
        scores = evaluate(self.query.features, self.gallery.features, *self._get_labels(slice(None)))
        matched = np.flatnonzero(scores.ranks)
        if self._reranking:
            scores = self._compute_reranked_scores(matched)
        return replace(scores, cmc=self._compute_single_shot_cmc(matched)) if single_shot else scores

    def _compute_reranked_scores(self, matched: np.ndarray) -> Scores:
        ranks, cmc, precision = np.zeros(len(self.query.features), np.int64), np.zeros(len(self.gallery.features)), 0.0
        for queries, distances in self._iterate_blocks(matched):
            scores = evaluate_distances(distances, *self._get_labels(queries))
            ranks[queries] = scores.ranks
            cmc += len(queries) * scores.cmc
            precision += len(queries) * scores.mean_ap
        return Scores(cmc / len(matched), precision / len(matched), len(ranks) - len(matched), ranks)

    def _compute_single_shot_cmc(self, matched: np.ndarray) -> np.ndarray:
        length = min(SINGLE_SHOT_RANKS, len(np.unique(self.gallery.pids)) - 1)
        total = np.zeros(length)
        for queries, distances in self._iterate_blocks(matched):
            cmc, _ = torchreid.metrics.evaluate_rank(
                distances, *self._get_labels(queries), length, use_metric_cuhk03=True
            )
            total += len(queries) * cmc
        return total / len(matched)

    def find_nearest(self, k: int) -> Iterator[np.ndarray]:
        """Yield each query's `k` nearest gallery rows, excluding those of its own person and camera."""
        for queries, distances in self._iterate_blocks(np.arange(len(self.query.features))):
            for query, row in zip(queries, distances, strict=True):
                own = (self.gallery.pids == self.query.pids[query]) & (self.gallery.camids == self.query.camids[query])
                order = np.argsort(row)
                yield order[~own[order]][:k]

    def draw_rankings(self, directory: Path, k: int, size: tuple[int, int]) -> None:
        """Write one image per query: itself at the model's input `size`, then its `k` nearest, framed green or red."""

        def draw_tile(path: str, colour: tuple[int, int, int]) -> Image.Image:
            image = Image.fromarray(read_image(Path(path))).resize(size, Image.Resampling.BILINEAR)
            return ImageOps.expand(image, BORDER_WIDTH, colour)

        names: set[str] = set()
        step = size[0] + 2 * BORDER_WIDTH + GAP
        for query, rows in enumerate(self.find_nearest(k)):
            sheet = Image.new("RGB", (step * (len(rows) + 1) + 2 * GAP, size[1] + 2 * BORDER_WIDTH), "white")
            sheet.paste(draw_tile(self.query.paths[query], QUERY))
            for index, row in enumerate(rows, 1):
                colour = MATCH if self.gallery.pids[row] == self.query.pids[query] else MISS
                sheet.paste(draw_tile(self.gallery.paths[row], colour), (step * index + 3 * GAP, 0))
            name = Path(get_original_path(self.query.paths[query])).stem
            if name in names:
                name = f"{name}-{query}"
            names.add(name)
            image_path = directory / f"{name}.jpg"
            with translate_write_errors(image_path):
                sheet.save(image_path, quality=90)


def report_results(
    results: Mapping[str, Scores], ranks: Sequence[int], directory: Path, writer: Any, epoch: int
) -> None:
    """Print a table in place of torchreid's, and write the metrics to results.json and TensorBoard."""
    print("** Results **")
    print(" " * 6, "mAP".rjust(8), *(f"Rank-{rank}".rjust(8) for rank in ranks))
    for method, scores in results.items():
        print(method.ljust(6), *(f"{value:8.1%}" for value in (scores.mean_ap, *map(scores.rank, ranks))))
    skipped = results["none"].skipped
    if skipped:
        print(f"{skipped} queries have no match from another camera, and are not counted.")
    methods = {method: summarise_metrics([scores.to_percentages()]) for method, scores in results.items()}
    write_file(directory / "results.json", json.dumps({"methods": methods, "skipped": skipped}, indent=1).encode())
    if writer is not None:
        for method, scores in results.items():
            for metric, value in scores.to_percentages().items():
                writer.add_scalar(f"Test/{directory.name}/{method}/{metric}", value / 100, epoch)
