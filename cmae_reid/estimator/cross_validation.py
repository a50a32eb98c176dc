"""Folds over people, and the one loop over them. Selection, fusion and calibration read its held-out codes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from cmae_reid import tuning
from cmae_reid.arrays import sample_indices
from cmae_reid.estimator.bands import reduce_dimensions, truncate_projections
from cmae_reid.estimator.encoders import PostProcessing, compute_median_norm
from cmae_reid.estimator.linalg import materialise_rows
from cmae_reid.estimator.pairs import EncodedLabels, find_matching_pairs
from cmae_reid.estimator.preprocessing import PreprocessedData
from cmae_reid.estimator.solution import Candidate, Solver
from cmae_reid.estimator.training_set import RowIndices, TrainingSet
from cmae_reid.parallel import map_tasks


@dataclass(frozen=True)
class Fold:
    """A fold's training rows, and its test rows of unseen and of seen identities.

    Attributes:
        unseen: The rows of identities that are not in the training rows.
        seen: For some training people, their gallery rows and one probe that was held out of training.
    """

    train: RowIndices
    unseen: RowIndices
    seen: RowIndices

    @property
    def test(self) -> RowIndices:
        """The `unseen` rows, followed by the `seen` rows."""
        return RowIndices(*map(np.concatenate, zip(self.unseen, self.seen, strict=True)))


def is_labelled(training: TrainingSet) -> bool:
    """Return whether enough identities are labelled in both domains for cross-validation."""
    return len(training.paired_identities) >= tuning.MIN_PAIRED_IDENTITIES


def make_folds(training: TrainingSet, count: int, seed: int) -> list[Fold]:
    """Return at most `count` folds over a sample of the rows, grouped by person, else by track, else by row."""
    rng = np.random.default_rng(seed)
    sample = sample_identities(training.gallery_labels, training.probe_labels, rng, tuning.SELECTION_ROWS)
    gallery, probe = training.gallery_labels[sample.gallery], training.probe_labels[sample.probe]
    if is_labelled(training):
        gallery_owners, probe_owners = gallery.pids, probe.pids
        all_people = np.intersect1d(training.paired_identities, np.intersect1d(gallery_owners, probe_owners))
        count = max(2, min(count, len(all_people) // tuning.PEOPLE_PER_FOLD))
    else:
        gallery_owners, probe_owners = gallery.groups, probe.groups
        all_people = np.union1d(gallery_owners, probe_owners)

    folds = []
    for held_out in np.array_split(rng.permutation(all_people), count):
        new_gallery, new_probe = np.isin(gallery_owners, held_out), np.isin(probe_owners, held_out)
        retained = np.setdiff1d(all_people, held_out) if is_labelled(training) else all_people[:0]
        excluded = _hold_back_probes(probe_owners, rng.permutation(retained)[: len(held_out) // 2], rng)
        seen_gallery = np.isin(gallery_owners, probe_owners[excluded])
        folds.append(
            Fold(
                RowIndices(sample.gallery[~new_gallery], sample.probe[~new_probe & ~excluded]),
                RowIndices(sample.gallery[new_gallery], sample.probe[new_probe]),
                RowIndices(sample.gallery[seen_gallery], sample.probe[excluded]),
            )
        )
    return folds


def _hold_back_probes(owners: np.ndarray, people: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a mask over the probes that selects one probe of each of `people` who has several."""
    surplus = np.zeros(len(owners), bool)
    for person in people:
        if len(rows := np.flatnonzero(owners == person)) > 1:
            surplus[rng.choice(rows)] = True
    return surplus


def sample_identities(gallery: EncodedLabels, probe: EncodedLabels, rng: np.random.Generator, limit: int) -> RowIndices:
    """Return at most `limit` rows of each domain, sampled by identity, with a cap on each one's rows.

    People with matching pairs come first, in the same order in both domains.
    """
    if max(len(gallery), len(probe)) <= limit:
        return RowIndices(np.arange(len(gallery)), np.arange(len(probe)))
    paired = rng.permutation(np.unique(gallery.pids[find_matching_pairs(gallery, probe).gallery_weights > 0]))
    return RowIndices(_sample_domain(gallery, paired, rng, limit), _sample_domain(probe, paired, rng, limit))


def _sample_domain(domain: EncodedLabels, paired: np.ndarray, rng: np.random.Generator, limit: int) -> np.ndarray:
    rows_of: dict[int, list[int]] = defaultdict(list)
    for row in rng.permutation(len(domain)).tolist():
        rows_of[domain.groups[row]].append(row)
    group_of = dict(zip(domain.pids.tolist(), domain.groups.tolist(), strict=True))
    first = [group_of[person] for person in paired.tolist()]
    others = rng.permutation(np.setdiff1d(domain.groups, first)).tolist()

    quota = max(1, limit // min(tuning.SELECTION_PEOPLE, len(first) or len(others) or 1))
    within_quota, beyond_quota = [], []
    for group in first + others:
        within_quota += rows_of[group][:quota]
        beyond_quota += rows_of[group][quota:]
    return np.sort(np.array(within_quota + rng.permutation(beyond_quota).tolist(), int)[:limit])


@dataclass(frozen=True)
class FoldEmbeddings:
    """The codes of `fold.test`, from a model that was fitted on `fold.train`.

    Attributes:
        unblended: Where `gallery` is blended with the bridge, its codes without that.
        fitted_length: Without unit length, the median length of the training codes.
        length_share: The `max_length` for these unseen people, divided by `fitted_length`.
    """

    fold: Fold
    gallery: np.ndarray
    probes: np.ndarray
    unblended: np.ndarray | None = None
    fitted_length: float = 1.0
    length_share: float = 0.0

    def rescale_codes(self, fitted_length: float) -> FoldEmbeddings:
        """Return the codes rescaled to a model whose training codes have this median length."""
        scale = fitted_length / self.fitted_length
        unblended = None if self.unblended is None else scale * self.unblended
        return FoldEmbeddings(
            self.fold, scale * self.gallery, scale * self.probes, unblended, fitted_length, self.length_share
        )

    def remove_bridge(self) -> FoldEmbeddings:
        """Return a copy whose gallery codes are not blended with the bridge's."""
        return self if self.unblended is None else replace(self, gallery=self.unblended, unblended=None)

    @property
    def unseen_gallery(self) -> np.ndarray:
        """The (n, dim) gallery codes of people who were not in the fold's training set."""
        return self.gallery[: len(self.fold.unseen.gallery)]

    @property
    def unseen_probes(self) -> np.ndarray:
        """The (n, dim) probe codes of people who were not in the fold's training set."""
        return self.probes[: len(self.fold.unseen.probe)]


_Bands = tuple[list[TrainingSet], list[TrainingSet]]


@dataclass(frozen=True)
class _ProjectedFeatures:
    """A set's rows after the projections."""

    gallery: np.ndarray
    bridge: np.ndarray
    probe: np.ndarray


def cross_validate(
    reduction: PreprocessedData, candidates: Sequence[Candidate], folds: Sequence[Fold], dim: int | None, hubness: float
) -> list[list[FoldEmbeddings]]:
    """Return each candidate's held-out codes in each fold."""
    columns = reduction.count_projection_columns(dim, hubness)

    in_own_basis = map_tasks(partial(_reduce_fold, reduction), folds, "Preparing the folds")
    solvers = dict.fromkeys(candidate.solver for candidate in candidates)

    def evaluate_solver(task: tuple[tuple[Fold, _Bands], Solver]) -> dict[Candidate, FoldEmbeddings]:
        (fold, bands), solver = task
        projected = _project_fold(solver, *bands, columns)
        probe_groups = reduction.training.probe_labels.groups[fold.train.probe]
        users = [candidate for candidate in candidates if candidate.solver == solver]
        return {candidate: _encode_fold(candidate, fold, *projected, hubness, probe_groups) for candidate in users}

    tasks = list(product(zip(folds, in_own_basis, strict=True), solvers))  # More tasks than folds, to use all cores.
    tried = list(map_tasks(evaluate_solver, tasks, "Cross-validating"))
    return [[codes[candidate] for codes in tried if candidate in codes] for candidate in candidates]


def _reduce_fold(reduction: PreprocessedData, fold: Fold) -> _Bands:
    """Return each band's training and test rows, in a basis of the training rows only, as for new images."""
    directions = tuning.FOLD_DIRECTIONS if len(reduction.bands) == 1 else tuning.FOLD_BAND_DIRECTIONS
    fitted, tested = [], []
    for band in reduction.bands:
        rows, basis = reduce_dimensions(band.training.select_rows(fold.train), directions)
        others = band.training.select_rows(fold.test)
        fitted.append(rows)
        tested.append(others.with_sets([basis.project_rows(materialise_rows(part)) for part in others.sets]))
    return fitted, tested


def _project_fold(
    solver: Solver, fitted: Sequence[TrainingSet], tested: Sequence[TrainingSet], columns: int
) -> tuple[_ProjectedFeatures, _ProjectedFeatures]:
    """Return the training and test rows, after projections that are truncated as the final model's will be."""
    shortened = truncate_projections(fitted, [solver(band) for band in fitted], columns)
    gallery, probe = (np.vstack(domain, dtype=np.float32) for domain in zip(*shortened, strict=True))

    def project_bands(bands: Sequence[TrainingSet]) -> _ProjectedFeatures:
        return _ProjectedFeatures(
            np.hstack([band.gallery[:] for band in bands]) @ gallery,
            np.hstack([band.bridges[0][:] for band in bands]) @ probe,
            np.hstack([band.probe[:] for band in bands]) @ probe,
        )

    return project_bands(fitted), project_bands(tested)


def _encode_fold(
    candidate: Candidate,
    fold: Fold,
    fitted: _ProjectedFeatures,
    tested: _ProjectedFeatures,
    hubness: float,
    probe_groups: np.ndarray,
) -> FoldEmbeddings:
    postprocessing = PostProcessing(candidate.blend, candidate.unit_length)
    fitted_length, length_share = 1.0, 0.0
    if not candidate.unit_length:
        fitted_length = max(compute_median_norm(postprocessing.apply_to_gallery(fitted.gallery, fitted.bridge)), 1e-12)
        if candidate.max_length != 0:
            unseen = postprocessing.apply_to_gallery(tested.gallery, tested.bridge)[: len(fold.unseen.gallery)]
            postprocessing = replace(postprocessing, max_length=tuning.MAX_LENGTH_FACTOR * compute_median_norm(unseen))
            length_share = postprocessing.max_length / fitted_length
    if hubness and len(fitted.probe):
        rows = sample_indices(len(fitted.probe))
        postprocessing = postprocessing.with_hubness(hubness, fitted.probe[rows], probe_groups[rows])
    codes = postprocessing.apply_to_gallery(tested.gallery, tested.bridge), postprocessing.apply_to_probes(tested.probe)
    unblended = postprocessing.apply_to_gallery(tested.gallery) if candidate.blend else None
    return FoldEmbeddings(fold, *codes, unblended, fitted_length, length_share)
