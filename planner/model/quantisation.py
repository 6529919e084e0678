"""What a file's mix of tensor types is called."""

import re

IN_NAME = re.compile(r"(?<![a-z0-9])((?:UD-)?(?:[IT]?Q\d\w*|B?F16|F32|\w\wFP4\w*))", re.IGNORECASE)
# The values of `general.file_type` that say more than the type which holds the most bytes.
FILE_TYPES = {
    10: "Q2_K", 11: "Q3_K_S", 12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S",
    17: "Q5_K_M", 21: "Q2_K_S", 22: "IQ3_XS", 27: "IQ3_M", 29: "IQ2_M",
}  # fmt: skip


def quantisation_in(name: str) -> str | None:
    found = IN_NAME.findall(name)
    return found[-1].upper() if found else None


def quantisation_of(name: str, file_type: object, main_type: str) -> str:
    """Publishers' own mixes, such as UD-Q4_K_XL, are stated only in the name."""
    return quantisation_in(name) or (isinstance(file_type, int) and FILE_TYPES.get(file_type)) or main_type
