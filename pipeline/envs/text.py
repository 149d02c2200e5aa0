"""Text is stored as zero-padded UTF-8 in uint8 tensors, so only a team's encoder needs a vocabulary."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.errors import ParleyError

BYTES_PER_CHARACTER = 4


def pack_texts(texts: Any, width: int) -> Tensor:
    """Convert nested lists or an array of strings to `[..., width]`."""
    texts = np.asarray(texts, dtype=object)
    encoded = [text.encode() for text in texts.ravel()]
    if encoded and len(longest := max(encoded, key=len)) > width:
        raise ParleyError(f"the text {longest[:30].decode(errors='ignore')!r}... exceeds its space's max_length")
    return torch.from_numpy(np.array(encoded, f"S{width}").view(np.uint8).reshape(*texts.shape, width))


def unpack_texts(packed: Tensor) -> list[str]:
    """Convert `[N, width]` to N strings."""
    rows = packed.cpu().contiguous().numpy().view(f"S{packed.shape[1]}")
    return [text.decode() for text in rows.ravel().tolist()]
