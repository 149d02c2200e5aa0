# The default task, with rounds that are long enough to fill a GPU's larger batches.
extends: predator_prey_10
rounds:
  open: {steps: 10000000}
  gated: {steps: 6000000}
