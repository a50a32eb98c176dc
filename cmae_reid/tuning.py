"""Every constant that was tuned for accuracy, with its reason. Limits on memory and input stand beside their code."""

from typing import Any

# Normalising, and the basis that wide features are solved in.
MIN_CENTRING_ROWS = 20  # The mean of fewer rows adds more noise than it removes.
MIN_CENTRING_PEOPLE = 15  # The same for embeddings of fewer people, however many rows they have.
MAX_PERSON_SHARE = 0.2  # A person with a larger share of the probes is down-weighted in their mean.
DUPLICATE_DISTANCE = 0.5  # Unlabelled probes nearer than this share of the mean distance count as one person.
MIN_PROBE_SPREAD = 0.8  # That mean distance is at least this share of the bridge's.
FULL_BASIS_WIDTH = 1024  # Features this narrow keep every direction, even those that no training row uses.
MAX_DIRECTIONS = 2048  # As wide as the widest common embedding, which then needs no basis.
BASIS_ROWS = 4096  # Twice MAX_DIRECTIONS. The Gram matrix of more rows costs more than the fit.

# Bands.
BANDS = 4  # Head, chest, hips and legs.
BAND_DIRECTIONS = 512  # More gain nothing.
MAX_BANDED_PEOPLE = 400  # More people do show how the bands vary together, and one model is then better.

# Hubs.
HUBNESS = 0.4
HUB_NEIGHBOURS = 15
MIN_HUB_PROBES = 150  # Fewer say too little about where hubs are.

# The cohort: codes that stand for people in general.
COHORT_SIZE = 1024  # Encoding a gallery image meets every one.
COHORT_PARTNERS = 2  # Other people mixed into each code. It finds hubs as well as the probes' own codes do.
COHORT_POOL, MIN_COHORT_POOL = 0.1, 8  # They come from the nearest tenth: far enough to get past an unknown track.
MAX_PARTNER_SIMILARITY = 0.4  # Codes with a higher cosine may be one unlabelled person's, so they are never mixed.

# Cross-validation.
PEOPLE_PER_FOLD = 4  # A smaller held-out gallery cannot tell candidates apart.
MIN_PAIRED_IDENTITIES = 3 * PEOPLE_PER_FOLD  # Labels are used if at least this many identities are in both domains.
MIN_HOLD_OUT_GROUPS = 3 * PEOPLE_PER_FOLD  # Identities, tracks or unlabelled images in each domain, for three folds.
SELECTION_ROWS = 4000  # In each domain. Larger sets are sampled, so that choosing costs the same at any size.
SELECTION_PEOPLE = 100  # A sample leaves room for at least so many, however many images each has.
FOLD_DIRECTIONS, FOLD_BAND_DIRECTIONS = 512, 192  # Candidates rank alike in a larger basis, which costs far more.

# Margins between candidates, in standard errors over the held-out people.
CHANCE_MARGIN = 3  # Wrong labels must almost never pass for right ones.
RANDOM_LABELS_MARGIN = 2  # Below this, the user is told that the labels look wrong.
BETTER_MARGIN = 1  # With few people, the label-free model is the better bet unless the labels clearly help...
WORSE_MARGIN = 3  # ...but banded descriptors have little without labels, so there it is the other way round.

# The spectral solver's settings. See `Spectral` for their meaning.
# With no labels, the noise is LEAST_NOISE plus so much over the number of rows: few rows tend to the plain cosine.
LABEL_FREE = {"alpha": 1.0, "tie": 3.0, "match": 0.0}
MIN_NOISE = 1e-3
# A backbone has learnt to ignore most of what varies within a track. Hand-made descriptors, which come in bands, have
# not, and most of what varies among their probes is light and background. So they whiten where there are no tracks.
UNBANDED_ROWS = {"noise": 2.0, "keep": 4.0, "track": 0.7, "whiten": 0.0}
FULL_WEIGHT_TRACKED_SHARE = (
    0.5  # With a smaller share of the rows in tracks, those count for less: a few people's would mislead.
)
BANDED_ROWS = {"noise": 0.7, "keep": 4.0, "track": 5.0, "whiten": 0.7}
BANDED_TRACKS = {"noise": 0.3, "keep": 2.0, "track": 4.0, "whiten": 0.0}
LIGHTLY_LABELLED = {"keep": 1.5, "match": 0.3, "track": 0.0}  # On top of LABEL_FREE, for embeddings of few people.
LABELLED = (
    {"alpha": 0.01, "noise": 5e-4, "tie": 5.0, "keep": 0.0, "match": 1.0},  # Wide hand-made descriptors.
    {"alpha": 0.2, "noise": 4e-4, "tie": 3.0, "keep": 0.0, "match": 1.0},  # Embeddings of many people.
    {"alpha": 1.0, "noise": 1e-2, "tie": 10.0, "keep": 0.0, "match": 1.0},  # Weak signals, such as kinship.
)
# On top of the first, where a person has several probes. Their scatter also counts for people who have no match.
MULTI_SHOT_LABELLED = {"noise": 2.5e-4, "match": 0.3, "track": 0.7}
BLEND = 0.3
MAX_LENGTH_FACTOR = 1.1  # `max_length` over the median unseen person's length. Less costs unseen people accuracy.

# The descriptors' weight beside a backbone's 1, once their distances have one spread.
DESCRIPTOR_WEIGHTS = 0.02, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 10.0, 100.0  # Labels choose among these.
MIN_WEIGHT_SELECTION_PEOPLE = 20  # Fewer choose at random.
# Unless they clearly prefer one, the weight is a sum. It grows with what the descriptors have learnt from...
DESCRIPTOR_WEIGHT, WEIGHT_FOR_TRACKS = 0.08, 0.3
WEIGHT_FOR_MATCHES, FULL_WEIGHT_MATCH_COUNT = 1.0, 300  # In proportion to the probes that have a match, up to so many.
# ...and as the cosine between the backbone's embeddings of an image and of its nuisance copy falls.
BACKBONE_STABILITY, WEIGHT_FOR_INSTABILITY = (0.42, 0.5, 0.68, 0.76), (6.0, 0.75, 0.6, 0.0)
TRACK_INSTABILITY_FACTOR = (
    3.0  # That part counts so many times with tracks, which lift descriptors past such a backbone.
)
FITTED_SPREAD = 0.5  # Of the descriptors, among the people in the fit, as a share of that among unseen people.

# Pseudo-labels.
MATCH_GAP = 0.95  # Impostors alone give about 0.75, and a fifth of the probes with a match about 0.9.
MATCH_GAP_NOISE = 1.5  # Over the root of the number of people: two standard errors of that ratio.
CLUSTER_GAP, CLUSTER_STEP = 1.05, 1.4  # Several clusterings are tried, each this much coarser, so their bar is higher.
MIN_CLUSTER_COUNT = MIN_PAIRED_IDENTITIES  # Each cluster gives at most one pseudo-label.
AMBIGUOUS_SHARE = 0.2  # Of the probes, left out of the clusters. Leaving out half gives purer matches, but too few.
PSEUDO_LABEL_BLEND = 0.15  # For the descriptors.

# A gallery's threshold.
NAMED_HUB_RANKS = 1, 3  # A probe's hub level is its mean similarity to this slice of the people, nearest first.
UNNAMED_HUB_RANKS, UNNAMED_HUB_SHARES = (4, 12), (0.004, 0.012)  # The same for unnamed tracks: the larger of the two.
PROBE_HUB_WEIGHT, HALF_HUB_WEIGHT_PEOPLE = 0.65, 28  # In a small gallery that level is mostly noise.
NAMED_RATE_SHARE, LINKED_RATE_SHARE = 0.9, 0.5  # Of the rate, aimed at. Linking hides some impostors by joining them.
MIN_ENTRIES_TO_LINK = 12  # With fewer unnamed entries, a gallery does not run the linker.
MIN_LINKED_SHARE, MIN_LINKED_TRACKS = (
    0.45,
    15,
)  # Links are used if this share of the tracks, plus this count, has one.
# The weight of the gallery's quantile against the cohort's, by people. Mixtures have too light a tail.
GALLERY_QUANTILE_WEIGHTS = (20, 50, 300), (0.27, 0.45, 0.55)
CONCENTRATION_POWER = 0.6  # It would be 1 if the noise that a track averages out never raised an impostor's score.
MIN_COHORT = 100
MIN_CONCLUSIVE_RATE = 0.5  # "no match" requires that the true-match rate's lower bound is at least this.
MIN_DRIFT_SEARCHES, DRIFT_COSINE = 20, 0.15  # Unchanged cameras stayed under half of that.

# The expected true-match rate.
MIN_TRUE_MATCH_PEOPLE = 12  # The true-match distances of fewer people are not used.
MAX_RATE_ERROR = 0.15  # A rate is stated only if its whole interval is this close to it.
MAX_DISTINCT_AREA = 128 * 64  # Larger crops are one size class.
MIN_MATCHED_PEOPLE = 30  # An enrolled person's rate is the mean over this many people with the most similar entries...
FULL_COVERAGE = 0.9  # ...and over all others who have this share of those entries.
MIN_COVERAGE = 0.7  # With a smaller share, that mean is only a lower bound.
HELD_OUT_RATE_BIAS = 0.05  # A fold's model is not the final one, so its rate is uncertain by this much more.
MAX_MEAN_SHIFT = 0.03  # Between codes of unknown size. On CUHK03, downscaling by 2 to 4 gives 0.05, and by 8, 0.36.

# The bridge.
BRIDGE_SIZES = 9  # Quantiles of the probes' areas.
ENLARGED_AREA = 2  # Probes this many times the bridge's area were enlarged before we got them.
# The standard deviations of a nuisance copy's changes. All but the shift are of logarithms.
NUISANCE_ZOOM = 0.15, 0.08  # Across and down: trackers' boxes are less sure of a person's width.
NUISANCE_SHIFT = 0.08, 0.04  # As shares of the width and the height.
NUISANCE_LIGHT, NUISANCE_TINT = 0.2, 0.07  # Of the whole crop, and again of each of six patches.
NUISANCE_TONE = 0.25  # Of the gamma, and of the saturation.

# What each baseline chooses among: its ridge, or its number of directions. The first serves where nothing is chosen.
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

# The torchreid stage. A trained backbone knows its training people by heart, which leaves cross-validation nothing to
# go on. So the stage takes the label-free model, and leans on the labels just enough to help a frozen backbone.
STAGE_MATCH = 0.3
STAGE_IMAGES = 2500  # In each domain. More gain nothing.
STAGE_SMALL_SHARE = 0.1  # So many small images make a far camera. Fewer are strays.
STAGE_SCALES = (2.0, 3.0, 4.0, 6.0, 8.0)  # For small queries whose sizes no training image shows.

# Adapters: the regression.
ADAPTER_RIDGE = 1e-3  # Of the inputs' mean scatter. A tenth of it does as well.
ADAPTER_POSITIONS = 128  # Sampled per image and insertion point. Neighbouring positions are highly correlated.
ADAPTER_COMPONENTS = 16  # The neighbours are seen through so many. All of them cost twice as much, for under a point.
ADAPTER_DILATION_DIVISOR = (
    16  # Neighbours lie a sixteenth of the height away. Nearer ones hold nothing new in a tiny image.
)
ADAPTER_FINE_GRID = 1024  # A grid of more positions gets one adapter, however many insertion points it has.
# Which sizes get adapters. These are ratios of areas.
SHARP_QUANTILE = 0.9  # Of the gallery's areas. It is what sharp means, even where most of the gallery is tiny.
SMALL_AREA_RATIO = 1.6**2  # An image that is nearer than this to sharp has little to gain.
SIZE_SPREAD = 1.25**2  # The widest range that one set serves. Shrinking by 3 and by 4 stay apart.
SIZE_MARGIN = 1.2**2  # A set also serves images that are this much larger than any it was fitted for.
MIN_SIZE_SHARE = 0.02  # Of the small images. A rarer size takes the next set up.
MAX_ADAPTER_SETS = 5
# Whether a set is kept.
ADAPTER_HELD_OUT = 0.1
MIN_ADAPTER_IMAGES = 16
MIN_ADAPTER_GAIN = 0.05  # The share of the held-out error that it must remove.
# Gradient steps after the closed form.
REFINEMENT_IMAGES, REFINEMENT_BATCH_SIZE = 2500, 24
REFINEMENT_RATE = 0.004  # Adam's, as a share of each tensor's root mean square.
REFINEMENT_SHIFT = 0.05  # The largest, as a share of the height and the width.


# A site's encoders.
CAMERA_STATISTICS_IMAGES = 128  # Of each camera.
CAMERA_BIAS_IMAGES = 512
CAMERA_BIAS_SHARES = (
    0.016,
    0.024,
)  # The cameras' share of the embeddings' variance at which adapters start, and are whole.
CAMERA_VARIANCE_FLOOR = 0.01  # Of the channels' mean variance.
MIN_SAMPLED_CROPS = 4  # Of each track, when a site is over the memory limit.
SITE_STRIPES = 6  # Of each inner map.
SITE_DIRECTIONS, SITE_DIM = 1024, 320  # The basis, and the learnt values of a code. More of either gains under a point.
SITE_ITERATIONS = 2  # Of whitening and linking.
HALF_TRUST_TRACKS = 20  # A mean of so many tracks is subtracted by half.
MIN_AVERAGED_PEOPLE = 5  # A statistic of fewer people identifies them, so a model does not save it.
DUPLICATE_TRACK_DISTANCE = 0.45  # Of the distance between people. One person's tracks on one camera are at about 0.3.
MIN_SUBSAMPLED_RATIO = 3  # Of the median person's sample count. Ordinary track lengths vary this much.
SITE_NOISE, SITE_NOISE_ROWS = 0.5, 300
CAMERA_MAP_RIDGE, CAMERA_MAP_RIDGE_PEOPLE = 1.5, 300
EMBEDDING_WEIGHT_REPEATS, EMBEDDING_WEIGHT_PEOPLE = 1400, 40  # With so many of either, it weighs as much as the rest.
MIN_EMBEDDING_WEIGHT, MAX_EMBEDDING_WEIGHT = 0.45, 3.0  # A lighter one adds values to the code, and no accuracy.
AGREEMENT_MAPS, AGREEMENT_WEIGHT = (0.85, 0.98), 2.5  # Backbones from elsewhere stayed under the first mAP.
SITE_FLATTENING = 0.1  # The power of the variance that each direction is divided by. Look-alikes share the strongest.
SITE_HUBNESS = 0.4

# Transit times.
TRANSIT_BIN_SECONDS, TRANSIT_SMOOTHING_BINS = 4, 3  # Saved priors depend on the first.
SEARCH_TRANSIT_WEIGHT = 0.1  # Of the log prior, beside a squared distance.
MIN_PEOPLE = 12  # The minimum number of linked people from which transit times are estimated.
MAX_TRANSIT_SHARE = 0.9  # Some matches always have a delay that no link has shown.
MIN_TRANSIT_EVIDENCE = 5.0  # The log-likelihood ratio of the held-out links, with each person counted once.
