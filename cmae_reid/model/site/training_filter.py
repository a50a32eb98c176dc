"""A Bloom filter of a site's training samples. Their distances are biased low, so match rates exclude them.

A sample is identified by a hash of the signs of its code's first values, which does not depend on its path or labels.
The filter has one bit for each sample, and no code can be recovered from it.
"""

import numpy as np
import xxhash

SIGN_COUNT = 32  # More would make the hash sensitive to rounding.
BYTES_PER_SAMPLE = 8  # This gives one false positive in 64.


def _compute_bit_indices(codes: np.ndarray, bit_count: int) -> np.ndarray:
    signs = np.packbits(np.asarray(codes)[:, :-1][:, :SIGN_COUNT] > 0, axis=1)  # The last value may be a hub penalty.
    return np.array([xxhash.xxh3_64_intdigest(row.tobytes()) % bit_count for row in signs], np.int64)


def create_training_filter(codes: np.ndarray) -> np.ndarray:
    """Return the filter of (samples, dim) codes, as bytes."""
    bits = np.zeros(8 * BYTES_PER_SAMPLE * len(codes), bool)
    bits[_compute_bit_indices(codes, len(bits))] = True
    return np.packbits(bits)


def check_training_membership(training_filter: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return whether each of the (n, dim) gallery or probe codes is in the filter."""
    byte_indices, bit_offsets = np.divmod(_compute_bit_indices(codes, 8 * len(training_filter)), 8)
    return (training_filter[byte_indices] >> (7 - bit_offsets)) % 2 == 1
