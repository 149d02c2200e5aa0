env:
  id: predator_prey
  options: {size: 20, agents: 10, vision: 1, max_steps: 80}
rounds:
  silent: {start: scratch, gate: never, steps: null, budget: 0}
  open: {start: scratch, gate: random, steps: 1800000, budget: 0.7}
  gated: {start: open, gate: learned, steps: 900000, budget: 0.022}
