# The default task, trained for a few minutes.
env:
  id: predator_prey
  options: {size: 10, agents: 5, vision: 1, max_steps: 40}
rounds:
  silent: {start: scratch, gate: never, steps: null, budget: 0}
  open: {start: scratch, gate: random, steps: 600000, budget: 0.7}
  gated: {start: open, gate: learned, steps: 600000, budget: auto}
