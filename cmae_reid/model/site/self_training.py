"""Self-training of a site's encoders: whiten within tracks, link the tracks, and whiten within the linked people."""

from dataclasses import dataclass, replace

import numpy as np

from cmae_reid import tuning
from cmae_reid.arrays import UNLABELLED, l2_normalise, sample_indices
from cmae_reid.data.feedback import Constraints
from cmae_reid.data.tracks import Tracks
from cmae_reid.estimator.hubness import Hubness, mix_cohort
from cmae_reid.estimator.linalg import compute_second_moment
from cmae_reid.estimator.person_balance import PersonBalance
from cmae_reid.estimator.site_encoders import CameraNormaliser, SiteEncoders
from cmae_reid.linking.linker import TrackLinker
from cmae_reid.linking.transit_times import TransitTimes, fit_transit_times
from cmae_reid.metrics import evaluate
from cmae_reid.model.site import solver
from cmae_reid.progress import track_progress

AGREEMENT_PROBE_COUNT = 500
MIN_WHITENED_TRACKS = 20
MIN_TRUSTED_PROBABILITY = 0.7  # For training links. A wrong link trains the whitening to merge similar people.


@dataclass(frozen=True)
class SiteFit:
    """The encoders, the (tracks,) linked people that they fit, and (n, dim) mixtures of different people's codes."""

    encoders: SiteEncoders
    people: np.ndarray
    transit_times: TransitTimes | None
    cohort: np.ndarray


@dataclass(frozen=True)
class ReducedFeatures:
    """Normalised features as (samples, directions) `rows` in `basis`, and their first block at unit length."""

    normaliser: CameraNormaliser
    basis: np.ndarray
    rows: np.ndarray
    total_scatter: np.ndarray
    embeddings: np.ndarray

    @classmethod
    def from_features(cls, features: np.ndarray, normaliser: CameraNormaliser, cameras: np.ndarray) -> ReducedFeatures:
        normalised = normaliser(features, cameras)
        basis = solver.compute_basis(normalised, tuning.SITE_DIRECTIONS)
        rows, embeddings = normalised @ basis, l2_normalise(normalised[:, : normaliser.blocks[0]])
        return cls(normaliser, basis, rows, compute_second_moment(rows) / len(rows), embeddings)


def fit_site_encoders(
    features: np.ndarray,
    blocks: list[int],
    tracks: Tracks,
    constraints: Constraints = Constraints(),
    use_times: bool = True,
    has_embedding: bool = True,
    max_dim: int | None = None,
    is_trained: bool = False,
) -> SiteFit:
    """Fit on (samples, width) features.

    Args:
        blocks: The widths of the parts of a row.
        has_embedding: Whether the first block is a trained network's embedding, which a small site's codes include.
        max_dim: The maximum number of learnt values in a code.
        is_trained: Whether the network was trained on these samples and their links.
    """
    cameras, dim = tracks.sample_cameras, max_dim or tuning.SITE_DIM
    with track_progress("Fitting the site's encoders", tuning.SITE_ITERATIONS + 2) as advance:
        # 1. Centre each camera, and reduce the features to their top principal directions.
        embeddings, groups = features[:, : blocks[0]], constraints.compute_groups(tracks)
        balance = PersonBalance.from_samples(embeddings, tracks.sample_tracks, tracks.cameras, groups)
        means = solver.compute_camera_means(tracks.compute_means(features), balance)
        reduced = ReducedFeatures.from_features(features, CameraNormaliser(means, blocks), cameras)
        advance(1)

        # 2. Whiten within the current identities, and 3. link the tracks. The two steps alternate.
        people, linker = groups[tracks.sample_tracks], TrackLinker(MIN_TRUSTED_PROBABILITY, use_times)
        for _ in range(tuning.SITE_ITERATIONS):
            whitening = solver.fit_whitening(
                reduced.rows, reduced.total_scatter, people, dim, _get_flattening(is_trained)
            )
            codes = l2_normalise(reduced.rows @ whitening)
            if has_embedding and (weight := compute_embedding_weight(people)):
                codes = np.hstack([codes, weight * reduced.embeddings])
            track_people = find_trusted_people(linker, tracks.compute_means(l2_normalise(codes)), tracks, constraints)
            people = track_people[tracks.sample_tracks]
            advance(1)

        # 4. Fit the encoders that are saved, and 5. penalise hubs.
        balance = replace(balance, people=track_people)
        encoders = fit_linked_encoders(features, blocks, tracks, balance, has_embedding, dim, is_trained)
        advance(1)
    cohort = create_cohort(encoders, features, balance)
    if len(cohort) >= tuning.MIN_HUB_PROBES:
        encoders = replace(encoders, hubness=Hubness(tuning.SITE_HUBNESS, cohort))
    return SiteFit(encoders, track_people, fit_transit_times(track_people, tracks) if use_times else None, cohort)


def _get_flattening(is_trained: bool) -> float:
    return tuning.TRAINED_FLATTENING if is_trained else tuning.SITE_FLATTENING


def find_trusted_people(linker: TrackLinker, means: np.ndarray, tracks: Tracks, constraints: Constraints) -> np.ndarray:
    """Return the (tracks,) people of (tracks, dim) mean codes. Singletons are linked again, whitened by camera.

    A far camera's people resemble one another more than they resemble themselves on a sharp camera. Until the fit has
    learnt from some of those links, they pass for look-alikes.
    """
    people = linker.link_tracks(means, tracks, constraints).people
    sizes = np.bincount(people)[people]
    is_free = (sizes == 1) & (tracks.labels == UNLABELLED)
    is_free[constraints.different] = False
    if not is_free.any():
        return people

    whitened = l2_normalise(means)
    for camera in np.flatnonzero(np.bincount(tracks.cameras) >= MIN_WHITENED_TRACKS):
        rows = np.flatnonzero(tracks.cameras == camera)
        left, lengths, right = np.linalg.svd(whitened[rows], full_matrices=False)
        whitened[rows] = (left * lengths / np.sqrt(lengths**2 + np.mean(lengths**2) + 1e-12)) @ right
    whitened = l2_normalise(whitened) * np.linalg.norm(means, axis=1, keepdims=True)
    groups = linker.link_tracks(whitened, tracks, constraints).people

    # A free track joins the largest person in its group.
    by_size = np.argsort(-sizes, kind="stable")
    largest_people = people[by_size[np.unique(groups[by_size], return_index=True)[1]]]
    return np.unique(np.where(is_free, largest_people[groups], people), return_inverse=True)[1]


def fit_linked_encoders(
    features: np.ndarray,
    blocks: list[int],
    tracks: Tracks,
    balance: PersonBalance,
    has_embedding: bool,
    dim: int,
    is_trained: bool = False,
) -> SiteEncoders:
    """Return encoders fitted on the people in `balance`. No person dominates any of their arrays."""
    people, cameras = balance.people[tracks.sample_tracks], tracks.sample_cameras

    # 1. An embedding that already ranks the linked people well gets more weight and less centring. That shows
    # nothing if it was trained on those links, which it then ranks far better than it does other people.
    agreement = 0.0
    if has_embedding and not is_trained:
        agreement = compute_agreement(features[:, : blocks[0]], people, cameras)
    weight = max(compute_embedding_weight(people), agreement * tuning.AGREEMENT_WEIGHT) if has_embedding else 0.0
    means = solver.compute_camera_means(tracks.compute_means(features), balance)
    means[:, : blocks[0]] *= 1 - agreement
    normaliser = CameraNormaliser(means, blocks)

    # 2. Whiten by the linked people. A projection fitted on very few would span their features.
    rows = np.flatnonzero(balance.select_samples(by_camera=False))
    if len(rows):
        reduced = ReducedFeatures.from_features(features[rows], normaliser, cameras[rows])
        whitening = solver.fit_whitening(
            reduced.rows, reduced.total_scatter, people[rows], dim, _get_flattening(is_trained)
        )
        projection, codes = reduced.basis @ whitening, l2_normalise(reduced.rows @ whitening)
    else:
        projection = solver.create_random_projection(features.shape[1], dim)
        codes = np.empty((0, projection.shape[1]), np.float32)

    # 3. Map each camera onto the others.
    is_mapped = balance.select_samples(by_camera=True)[rows]
    rows, codes = rows[is_mapped], codes[is_mapped]
    maps = solver.fit_camera_maps(codes, people[rows], cameras[rows], len(tracks.camera_names))
    return SiteEncoders(tracks.camera_names, normaliser, projection, maps, weight)


def create_cohort(encoders: SiteEncoders, features: np.ndarray, balance: PersonBalance) -> np.ndarray:
    """Return (n, dim) mixtures of different people's codes. A site with too few people has none."""
    rows = np.flatnonzero(balance.select_samples(by_camera=False))
    if not len(rows):
        return np.empty((0, encoders.dim), np.float32)
    rows = rows[sample_indices(len(rows))]
    tracks = balance.sample_tracks[rows]
    codes = np.asarray(encoders.encode_probe(features[rows], balance.cameras[tracks]))

    # A dominant person's tracks on two cameras may be neither linked nor duplicates, so no two such rows are mixed.
    is_dominant = balance.find_dominant_tracks()[tracks]
    are_duplicates = balance.find_duplicates(tracks, tracks) | np.outer(is_dominant, is_dominant)
    return mix_cohort(codes, balance.people[tracks], are_duplicates)


def compute_embedding_weight(people: np.ndarray) -> float:
    """Return the norm of the embedding relative to the learnt code, given each sample's person.

    The projection overfits when `person_count` or `repeat_count` is small, so the weight is then larger.
    """
    person_count = len(np.unique(people))
    repeat_count = max(len(people) - person_count, 1)
    square = max(tuning.EMBEDDING_WEIGHT_REPEATS / repeat_count, tuning.EMBEDDING_WEIGHT_PEOPLE / person_count)
    return min(square**0.5, tuning.MAX_EMBEDDING_WEIGHT) if square**0.5 >= tuning.MIN_EMBEDDING_WEIGHT else 0.0


def compute_agreement(embeddings: np.ndarray, people: np.ndarray, cameras: np.ndarray) -> float:
    """Return the cross-camera mAP of the (samples, width) `embeddings` on `people`, rescaled to the range 0 to 1.

    Near 1, the learnt code cannot improve on the embedding, and only adds noise.
    """
    views = np.unique(np.column_stack([people, cameras]), axis=0)
    rows = np.flatnonzero(np.bincount(views[:, 0])[people] > 1)
    if not len(rows):
        return 0.0
    rows, embeddings = rows[sample_indices(len(rows), AGREEMENT_PROBE_COUNT)], l2_normalise(embeddings)
    mean_ap = evaluate(embeddings[rows], embeddings, people[rows], people, cameras[rows], cameras).mean_ap
    return float(np.interp(mean_ap, tuning.AGREEMENT_MAPS, (0, 1)))
