"""Seeds the global generators, for environments that draw from them."""

import random
import sys

import numpy as np


def seed_global_generators(seed: int) -> None:
    """A worker process has torch only if its environment imports it."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
