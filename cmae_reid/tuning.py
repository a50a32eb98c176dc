"""Every constant that was tuned for accuracy, with its reason. Memory and input limits are in their modules."""

from typing import Any

# Normalisation, and the reduced basis for wide features.
MIN_CENTRING_ROWS = 20  # The mean of fewer rows adds more noise than it removes.
MIN_CENTRING_PEOPLE = 15  # The same limit in identities, for embeddings.
MAX_PERSON_SHARE = 0.2  # A person with a larger share of the probes is down-weighted in their mean.
DUPLICATE_DISTANCE = 0.5  # Unlabelled probes within this fraction of the mean distance count as one identity.
MIN_PROBE_SPREAD = 0.8  # A lower bound on that mean distance, as a fraction of the bridge's.
FULL_BASIS_WIDTH = 1024  # Up to this feature width, the basis is the identity.
MAX_DIRECTIONS = 2048  # The largest common embedding width, so embeddings are not reduced.
BASIS_ROWS = 4096  # Twice MAX_DIRECTIONS. The Gram matrix of more rows costs more than the fit.

# Bands.
BANDS = 4  # Head, chest, hips and legs.
BAND_DIRECTIONS = 512  # A larger basis does not improve accuracy.
MAX_BANDED_PEOPLE = 400  # With more identities, the covariance between bands can be estimated.

# Hubs.
HUBNESS = 0.4
HUB_NEIGHBOURS = 15
MIN_HUB_PROBES = 150  # With fewer probes, the estimated penalty is too noisy.

# The cohort: mixed codes that approximate the distribution of probes.
COHORT_SIZE = 1024  # Encoding a gallery image computes its distance to every cohort code.
COHORT_PARTNERS = 2  # Other identities mixed into each code. Mixing does not reduce the hub penalty's gain.
COHORT_POOL, MIN_COHORT_POOL = 0.1, 8  # The fraction and minimum count of neighbours that partners are drawn from.
MAX_PARTNER_SIMILARITY = 0.4  # Codes with a higher cosine may have the same identity, so they are not mixed.

# Cross-validation.
PEOPLE_PER_FOLD = 4  # A smaller held-out gallery cannot rank the candidates.
MIN_PAIRED_IDENTITIES = 3 * PEOPLE_PER_FOLD  # Labels are used if at least this many identities are in both domains.
MIN_HOLD_OUT_GROUPS = 3 * PEOPLE_PER_FOLD  # Identities, tracks or unlabelled images in each domain, for three folds.
SELECTION_ROWS = 4000  # In each domain. Larger sets are sampled, which bounds the cost of selection.
SELECTION_PEOPLE = 100  # Rows per identity are capped so that a sample holds at least this many identities.
FOLD_DIRECTIONS, FOLD_BAND_DIRECTIONS = 512, 192  # A larger basis is slower and ranks the candidates equally.

# Margins between candidates, in standard errors over the held-out people.
CHANCE_MARGIN = 3  # Over chance, for labels to be used. It keeps false acceptance of wrong labels rare.
RANDOM_LABELS_MARGIN = 2  # Below this margin over chance, a warning says that the labels look random.
BETTER_MARGIN = 1  # A supervised candidate must beat the label-free one by this margin.
WORSE_MARGIN = 3  # For banded descriptors, it is selected unless it is worse by this margin.

# The spectral solver's settings. See `Spectral` for their meaning.
# Without labels, `noise` is MIN_NOISE plus the value below over the row count, so few rows give nearly the cosine.
LABEL_FREE = {"alpha": 1.0, "tie": 3.0, "match": 0.0}
MIN_NOISE = 1e-3
# A backbone is nearly invariant within a track. The variance of banded descriptors is mostly illumination and
# background, so they use `whiten` if there are no tracks.
UNBANDED_ROWS = {"noise": 2.0, "keep": 4.0, "track": 0.7, "whiten": 0.0}
FULL_WEIGHT_TRACKED_SHARE = 0.5  # Below this fraction of tracked rows, `track` is scaled down in proportion.
BANDED_ROWS = {"noise": 0.7, "keep": 4.0, "track": 5.0, "whiten": 0.7}
BANDED_TRACKS = {"noise": 0.3, "keep": 2.0, "track": 4.0, "whiten": 0.0}
LIGHTLY_LABELLED = {"keep": 1.5, "match": 0.3, "track": 0.0}  # Overrides LABEL_FREE for embeddings of few people.
LABELLED_EMBEDDINGS = {"alpha": 0.2, "noise": 4e-4, "tie": 3.0, "keep": 0.0, "match": 1.0}  # Of many people.
LABELLED_DESCRIPTORS = {"alpha": 0.01, "noise": 5e-4, "tie": 5.0, "keep": 0.0, "match": 1.0}
# Overrides those if identities have several probes, whose scatter is usable even without a gallery match.
MULTI_SHOT_LABELLED = {"noise": 2.5e-4, "match": 0.3, "track": 0.7}
BLEND = 0.3
MAX_LENGTH_FACTOR = 1.1  # `max_length` over the median code norm of unseen identities. Less reduces accuracy.

# The descriptors' weight relative to the backbone's, after both distances are scaled to the same spread.
DESCRIPTOR_WEIGHTS = 0.02, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 10.0, 100.0  # The candidates for cross-validation.
MIN_WEIGHT_SELECTION_PEOPLE = 20  # With fewer identities, the selection is no better than chance.
# Unless a candidate is significantly better, the weight is the sum of a base, a match term and an instability term.
DESCRIPTOR_WEIGHT = 0.08
FULL_WEIGHT_MATCH_COUNT = 300  # The match term grows from 0 to 1 with the matched probes, up to this count.
# The instability term is the slope times the shortfall of `backbone_stability` from STABLE_COSINE.
STABLE_COSINE, INSTABILITY_SLOPE = 0.76, 4.4
TRACK_INSTABILITY_FACTOR = 3.0  # Multiplies the instability term if there are tracks, which improve the descriptors.
FITTED_SPREAD = 0.5  # The descriptors' spread on training identities, as a fraction of that on unseen ones.

# Pseudo-labels.
MATCH_GAP = 0.95  # The first gap ratio is about 0.75 for impostors, and 0.9 if 20% of the probes have a match.
MATCH_GAP_NOISE = 1.5  # Divided by the square root of the group count, it is two standard errors of that ratio.
CLUSTER_GAP, CLUSTER_STEP = 1.05, 1.4  # The ratio for clusters, and the factor between successive cluster counts.
MIN_CLUSTER_COUNT = MIN_PAIRED_IDENTITIES  # Each cluster gives at most one pseudo-label.
AMBIGUOUS_SHARE = 0.2  # The fraction of probes left unlabelled. At 0.5, precision is higher but recall too low.

# A gallery's threshold.
NAMED_HUB_RANKS = 1, 3  # A probe's hub level is its mean similarity to this slice of the people, nearest first.
UNNAMED_HUB_RANKS, UNNAMED_HUB_SHARES = (4, 12), (0.004, 0.012)  # The same for unnamed tracks: the larger of the two.
PROBE_HUB_WEIGHT, HALF_HUB_WEIGHT_PEOPLE = 0.65, 28  # The weight shrinks in a small gallery, where that level is noisy.
NAMED_RATE_SHARE, LINKED_RATE_SHARE = 0.9, 0.5  # Of the requested rate. Wrong links remove some impostor scores.
MIN_ENTRIES_TO_LINK = 12  # With fewer unnamed entries, a gallery does not run the linker.
MIN_LINKED_SHARE, MIN_LINKED_TRACKS = 0.45, 15  # Links are used if this share of the tracks, plus this count, has one.
# The weight of the gallery's quantile against the cohort's, by person count. The cohort underestimates the tail.
GALLERY_QUANTILE_WEIGHTS = (20, 50, 300), (0.27, 0.45, 0.55)
CONCENTRATION_POWER = 0.6  # Below 1, because per-crop noise also raises impostors' maximum scores.
MIN_COHORT = 100
MIN_CONCLUSIVE_RATE = 0.5  # "no match" requires that the true-match rate's lower bound is at least this.
MIN_DRIFT_SEARCHES, DRIFT_COSINE = 20, 0.15  # On unchanged cameras, the measured shift was below half of this.

# The expected true-match rate.
MIN_TRUE_MATCH_PEOPLE = 12  # The true-match distances of fewer people are not used.
MAX_RATE_ERROR = 0.15  # A rate is reported only if both bounds of its interval are within this distance.
MAX_DISTINCT_AREA = 128 * 64  # Larger crops are one size class.
MIN_MATCHED_PEOPLE = 30  # An enrolled person's rate is averaged over this many people with the most similar entries.
FULL_COVERAGE = 0.9  # People with at least this coverage of those entries are always included.
MIN_COVERAGE = 0.7  # With lower coverage, that average is only a lower bound.
HELD_OUT_RATE_BIAS = 0.05  # Widens the interval of a rate from the folds, whose models differ from the final one.
MAX_MEAN_SHIFT = 0.03  # Between codes of unknown size. On CUHK03, downscaling by 2 to 4 gives 0.05, and by 8, 0.36.

# The bridge.
BRIDGE_SIZES = 9  # Quantiles of the probes' areas.
ENLARGED_AREA = 2  # Probes with this multiple of the bridge's area are taken to be upscaled.
# The standard deviations of a nuisance copy's changes. All but the shift are of logarithms.
NUISANCE_ZOOM = 0.15, 0.08  # Horizontal and vertical. The width of a tracker's box varies more than its height.
NUISANCE_SHIFT = 0.08, 0.04  # As fractions of the width and the height.
NUISANCE_LIGHT, NUISANCE_TINT = 0.2, 0.07  # Of the whole crop, and again of each of six patches.
NUISANCE_TONE = 0.25  # Of the gamma, and of the saturation.

# Each baseline's search grid: its ridge, or its number of directions. The first value is the default.
GRIDS: dict[str, Any] = {
    "ridge": (1e-2, 1e-4, 1e-3, 1e-1),
    "uncoupled": (100, 25, 50),
    "xqda": (1e-3, 1.5e-4, 4e-4, 5e-3),
    "kissme": (34, 16, 64, 100),
    "cca": (1e-3, 1e-5, 1e-4, 1e-2, 1e-1),
    "nrml": (40, 10, 20, 80),
    "lmnn": {"directions": (64, 34, 100), "iterations": (5, 2, 20)},
    "itml": {"directions": (64, 34, 100), "slack": (1.0, 0.1, 10.0)},
    "scdl": {"directions": (34, 64), "sparsity": (0.1, 0.03, 0.3), "ridge": (0.1, 1.0)},
}

# The torchreid stage. The backbone was trained on these identities, so cross-validation on them is biased.
# The stage therefore uses the label-free parameters, with this small weight on the matching pairs.
STAGE_MATCH = 0.3
STAGE_IMAGES = 2500  # In each domain. More do not improve accuracy.
STAGE_SMALL_SHARE = 0.1  # The fraction of small images from which they count as a domain, and not as outliers.
STAGE_SCALES = (2.0, 3.0, 4.0, 6.0, 8.0)  # Used if the queries are small and no training image is.

# Adapters: the regression.
ADAPTER_RIDGE = 1e-3  # Relative to the inputs' mean scatter. 1e-4 gives the same accuracy.
ADAPTER_POSITIONS = 128  # Sampled per image and insertion point. Neighbouring positions are highly correlated.
ADAPTER_COMPONENTS = 16  # Principal components of each neighbour. All of them double the cost, for under a point.
ADAPTER_DILATION_DIVISOR = 16  # The dilation is the height over this. In a small image, nearer positions are redundant.
ADAPTER_FINE_GRID = 1024  # A grid of more positions gets one adapter, however many insertion points it has.
# Which sizes get adapters. These are ratios of areas.
SHARP_QUANTILE = 0.9  # The quantile of the gallery's areas that defines a sharp image.
SMALL_AREA_RATIO = 1.6**2  # An image is small if the sharp area is at least this multiple of its own.
SIZE_SPREAD = 1.25**2  # The widest range of a size group. It separates scale factors 3 and 4.
SIZE_MARGIN = 1.2**2  # A set also applies up to this multiple of its largest training area.
MIN_SIZE_SHARE = 0.02  # Of the small images. A rarer size uses the set for the next larger size.
MAX_ADAPTER_SETS = 5
MAX_SIZE_GAP = 1.2  # Two groups are contiguous if their nearest areas differ by at most this.
MERGED_SIZE_SPREAD = 1.8**2  # The widest range of contiguous groups that share a set. It costs about 0.2 of mAP.
# A set's training images. More gain nothing: about 50 suffice at a scale factor of 2, and 300 at 8.
MIN_SET_IMAGES, SET_IMAGES_PER_AREA_RATIO = 64, 12
# Validation of an adapter set.
ADAPTER_HELD_OUT, MAX_ADAPTER_HELD_OUT = 0.1, 24  # The fraction of the images, and their maximum count.
MIN_ADAPTER_IMAGES = 16
MIN_ADAPTER_GAIN = 0.05  # The minimum relative reduction of the validation error.
# Gradient steps after the closed form.
REFINEMENT_IMAGES, REFINEMENT_BATCH_SIZE = 2500, 24
REFINEMENT_RATE = 0.004  # Adam's learning rate, relative to each tensor's root mean square.
REFINEMENT_SHIFT = 0.05  # The maximum augmentation shift, as a fraction of the height and the width.

# A site's encoders.
CAMERA_STATISTICS_IMAGES = 128  # Of each camera.
CAMERA_BIAS_IMAGES = 512
CAMERA_BIAS_SHARES = 0.016, 0.024  # The between-camera variance fractions for adapter strengths 0 and 1.
CAMERA_VARIANCE_FLOOR = 0.01  # Of the channels' mean variance.
MIN_SAMPLED_CROPS = 4  # Of each track, when a site is over the memory limit.
SITE_STRIPES = 6  # Of each inner map.
SITE_DIRECTIONS, SITE_DIM = 1024, 320  # The basis size and the learnt code size. Larger ones gain under a point.
SITE_ITERATIONS = 2  # Of whitening and linking.
HALF_TRUST_TRACKS = 20  # The track count at which a mean is shrunk by half.
MIN_AVERAGED_PEOPLE = 5  # A statistic of fewer people identifies them, so a model does not save it.
DUPLICATE_TRACK_DISTANCE = 0.45  # Of the distance between people. One person's tracks on one camera are at about 0.3.
MIN_SUBSAMPLED_RATIO = 3  # Of the median person's sample count. Ordinary track lengths vary this much.
SITE_NOISE, SITE_NOISE_ROWS = 0.5, 300
CAMERA_MAP_RIDGE, CAMERA_MAP_RIDGE_PEOPLE = 1.5, 300
EMBEDDING_WEIGHT_REPEATS, EMBEDDING_WEIGHT_PEOPLE = 1400, 40  # At either count, the embedding's weight is 1.
MIN_EMBEDDING_WEIGHT, MAX_EMBEDDING_WEIGHT = 0.45, 3.0  # A lower weight lengthens the code and gains no accuracy.
# Backbones that were trained on other sites scored below the first mAP.
AGREEMENT_MAPS, AGREEMENT_WEIGHT = (0.85, 0.98), 2.5
SITE_FLATTENING = 0.1  # Each direction is divided by this power of its variance, which separates similar people.
# Training moves similar people together along a few directions. At SITE_FLATTENING, the linker merges them.
TRAINED_FLATTENING = 0.5
SITE_HUBNESS = 0.4

# Transit times.
TRANSIT_BIN_SECONDS, TRANSIT_SMOOTHING_BINS = 4, 3  # Saved priors depend on the first.
SEARCH_TRANSIT_WEIGHT = 0.1  # Multiplies the log prior, which is subtracted from a squared distance.
MIN_TRANSIT_PEOPLE = 12  # The minimum number of linked people from which transit times are estimated.
MAX_TRANSIT_SHARE = 0.9  # The remaining probability is for delays that no link has shown.
MIN_TRANSIT_EVIDENCE = 5.0  # The log-likelihood ratio of the held-out links, with each person counted once.
