"""What a kernel writes about one tensor: a slot of float64 columns, and optionally a histogram."""

from typing import Final

import numpy as np
import numpy.typing as npt

COUNT: Final = 0
"""The number of elements, finite or not."""
SUM: Final = 1
SQUARES: Final = 2
"""The sums and the extremes cover finite elements only, since gloo's MAX mishandles NaN."""
NANS: Final = 3
POSINFS: Final = 4
NEGINFS: Final = 5
ZEROS: Final = 6
CHECKSUM: Final = 7
MAX: Final = 8
NEGMIN: Final = 9
"""The negated minimum, so that one MAX reduction serves both extremes."""
INDEX: Final = 10
"""The place in ``tensor.flatten()`` of the first non-finite element, or else of the largest in
magnitude: the first of equals."""
IN_TOKEN: Final = 11
IN_CHANNEL: Final = 12
"""What lies in that element's token, ``tensor[i, j, :]``, and in its channel, ``tensor[..., k]``:
the number of non-finite elements if the tensor has any, and else the sum of squares. A kernel reads
a token or a channel only if that could hold ``MOST`` of the tensor's, and else writes 0."""
SLOT_WIDTH: Final = 13

SUMS: Final = slice(0, MAX)
EXTREMES: Final = slice(MAX, INDEX)
MOST: Final = 0.9
"""The share of the sum of squares from which a spike lies in one element, token or channel."""
NOT_READ: Final = -1.0
"""What a kernel that never reads the token and the channel writes for them."""

# Raw power sums cancel when the mean dwarfs the spread. When higher moments are wanted, five more
# columns come last: a pivot near the mean, and the sums of the first four powers of x - pivot.
MOMENT_WIDTH: Final = 5
PIVOT: Final = -5
POWERS: Final = slice(-4, None)

# The checksum is the sum, modulo 2**32, of one mixed value per word of the tensor:
#     m = (word ^ word >> MIX_SHIFT) * (FIRST_FACTOR + index * FACTOR_STEP);   m ^= m >> MIX_SHIFT
# Every factor is odd, which makes the mix a bijection, so a change to any one word changes the
# sum. A word is an element's bits, zero-extended to 32; a float64 element is two words.
FIRST_FACTOR: Final = 0x45D9F3B1
FACTOR_STEP: Final = 0x2545F492
MIX_SHIFT: Final = 16
CHECKSUM_MODULUS: Final = 2**32

# A histogram counts finite elements by sign and binary exponent e, where 2**(e-1) <= |x| < 2**e.
# Bins ascend: negative values, zero, positive values. The outermost exponents are open-ended.
LOWEST_EXPONENT: Final = -63
HIGHEST_EXPONENT: Final = 64
ZERO_BIN: Final = HIGHEST_EXPONENT - LOWEST_EXPONENT + 1
BIN_COUNT: Final = 2 * ZERO_BIN + 1

FORMATS: Final = {
    "fp16": (2.0**-25, 65504.0),
    "fp8_e4m3": (2.0**-10, 448.0),
    "fp8_e5m2": (2.0**-17, 57344.0),
}
"""Each narrow format's size below which a value rounds to zero, and its largest value."""

# The largest values are not powers of two, so a count of what exceeds each follows the bins.
HISTOGRAM_WIDTH: Final = BIN_COUNT + len(FORMATS)


def sizes_at_index(slots: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
    """The magnitude of the element at each slot's index. It is infinite if that is not finite."""
    has_nonfinite = slots[:, NANS : NEGINFS + 1].any(axis=1)
    return np.where(has_nonfinite, np.inf, slots[:, EXTREMES].max(axis=1))
