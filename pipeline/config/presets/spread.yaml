env:
  id: spread
  options: {agents: 3, max_steps: 25, continuous: false}
rounds:
  silent: {start: scratch, gate: never, steps: null, budget: 0}
  open: {start: scratch, gate: random, steps: 1000000, budget: 0.7}
  gated: {start: open, gate: learned, steps: 500000, budget: auto}
