env:
  id: traffic_junction
  options: {level: easy}
rounds:
  silent: {start: scratch, gate: never, steps: null, budget: 0}
  open: {start: scratch, gate: random, steps: 1200000, budget: 0.7}
  gated: {start: open, gate: learned, steps: 800000, budget: 0.29}
