env:
  id: predator_prey
  options: {size: 5, agents: 3, vision: 0, max_steps: 20}
rounds:
  silent: {start: scratch, gate: never, steps: null, budget: 0}
  open: {start: scratch, gate: random, steps: 3000000, budget: 0.7}
  gated: {start: open, gate: learned, steps: 2000000, budget: 0.115}
