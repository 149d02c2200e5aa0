"""The vocabulary that maps a team's words to ids."""

import unicodedata
from collections.abc import Iterable
from itertools import islice

PADDING, UNKNOWN = 0, 1
CAPACITY = 4096  # ids, including those two


def split_words(text: str) -> list[str]:
    """Return lower-case words in any script, and numbers. Each punctuation mark is a separate word."""
    text = unicodedata.normalize("NFC", text).lower()
    return "".join(f" {char} " if unicodedata.category(char)[0] == "P" else char for char in text).split()


class Vocabulary:
    """It grows in training only. A word that it lacks, or has no capacity for, is `UNKNOWN`."""

    def __init__(self) -> None:
        self.ids: dict[str, int] = {}

    def add_words(self, words: Iterable[str]) -> None:
        new_words = (word for word in dict.fromkeys(words) if word not in self.ids)
        for word in islice(new_words, CAPACITY - 2 - len(self.ids)):
            self.ids[word] = 2 + len(self.ids)

    def encode_text(self, text: str) -> list[int]:
        return [self.ids.get(word, UNKNOWN) for word in split_words(text)]
