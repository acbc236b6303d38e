"""What a kernel writes about one tensor: a slot of float64 columns, and optionally a histogram."""

from typing import Final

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
SLOT_WIDTH: Final = 10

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
