# The default rounds in seconds. It shows that the pipeline runs, and learns little.
env:
  id: predator_prey
  options: {size: 4, agents: 3, vision: 0, max_steps: 8}
rounds:
  silent: {start: scratch, gate: never, steps: null, budget: 0}
  open: {start: scratch, gate: random, steps: 50000, budget: 0.7}
  gated: {start: open, gate: learned, steps: 25000, budget: auto}
