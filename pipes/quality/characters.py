"""The sets of characters that the rules name, and a table of them for kernels."""

import sys

import numpy as np
import numpy.typing as npt


def _characters(ranges: str) -> frozenset[str]:
    bounds = [[int(bound, 16) for bound in each.split("-")] for each in ranges.split()]
    return frozenset(chr(code) for each in bounds for code in range(each[0], each[-1] + 1))


# What ends a sentence, and other punctuation, as datatrove has them. They do not follow Unicode's versions.
TERMINAL = _characters(
    "21 2E 3F 589 61D-61F 6D4 700-702 7F9 837 839 83D-83E 964-965 104A-104B 1362 1367-1368 166E 1735-1736 17D4-17D6 "
    "17D9-17DA 1803 1809 1944-1945 1AA8-1AAB 1B5A-1B5B 1B5E-1B5F 1B7D-1B7E 1C3B-1C3C 1C7E-1C7F 203C-203D 2047-2049 "
    "2E2E 2E3C 2E53-2E54 3002 A4FF A60E-A60F A6F3 A6F7 A876-A877 A8CE-A8CF A92F A9C8-A9C9 AA5D-AA5F AAF0-AAF1 ABEB "
    "FE52 FE56-FE57 FF01 FF0E FF1F FF61 10A56-10A57 10F55-10F59 10F86-10F89 11047-11048 110BE-110C1 11141-11143 "
    "111C5-111C6 111CD 111DE-111DF 11238-11239 1123B-1123C 112A9 1144B-1144C 115C2-115C3 115C9-115D7 11641-11642 "
    "1173C-1173E 11944 11946 11A42-11A43 11A9B-11A9C 11C41-11C42 11EF7-11EF8 11F43-11F44 16A6E-16A6F 16AF5 "
    "16B37-16B38 16B44 16E98 1BC9F 1DA88 "
)
PUNCT = _characters(
    "0-8 B-1F 21-2F 3A-40 5B-60 7B-9F AB B4 BB 2013-2014 2019 201C-201E 2026 2236 2501 25BA 3001-3002 3008-300D "
    "3010-3011 FF01 FF05 FF08-FF09 FF0C FF0E FF11 FF1A-FF1B FF1F FF5E"
)
LINE_BREAKS = _characters("A-D 1C-1E 85 2028-2029")  # Those of `str.splitlines`.

# The blocks of Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
_SPACELESS_BLOCKS = [
    (0xE00, 0x109F),
    (0x1780, 0x17FF),
    (0x3005, 0x30FF),
    (0x3400, 0x9FFF),
    (0xF900, 0xFAFF),
    (0xFF66, 0xFF9F),
    (0x20000, 0x3FFFF),
]

# The bits of CLASSES. SPACE, ALPHA, DECIMAL and UPPER are as the methods of `str` see them.
SPACE, LINE_BREAK, ALPHA, DECIMAL, UPPER, IS_TERMINAL, IS_PUNCT, SPACELESS = (1 << bit for bit in range(8))


def _classes() -> npt.NDArray[np.uint8]:
    every = np.arange(sys.maxunicode + 1, dtype=np.uint32).view("U1")
    table = np.zeros(len(every), np.uint8)
    table[np.strings.isspace(every)] |= SPACE
    table[np.strings.isalpha(every)] |= ALPHA
    table[np.strings.isdecimal(every)] |= DECIMAL
    table[np.strings.isupper(every)] |= UPPER
    for bit, members in [(LINE_BREAK, LINE_BREAKS), (IS_TERMINAL, TERMINAL), (IS_PUNCT, PUNCT)]:
        table[list(map(ord, members))] |= bit
    for first, last in _SPACELESS_BLOCKS:
        table[first : last + 1] |= SPACELESS
    return table


# By code point. Kernels take it as an argument, since Numba cannot cache a constant of this size.
CLASSES = _classes()
