"""From an observation to a weight update: collector, advantages, losses, learner and trainer."""
