env:
  id: traffic_junction
  options: {level: medium}
rounds:
  silent: {start: scratch, gate: never, steps: null, budget: 0}
  open: {start: scratch, gate: random, steps: 2200000, budget: 0.7}
  gated: {start: open, gate: learned, steps: 1300000, budget: 0.29}
