# Each of mpe2's two agents sees the other's goal, with their own speech muted. Requires the pettingzoo extra.
env:
  id: simple_reference
  options: {}
rounds:
  silent: {start: scratch, gate: never, steps: null, budget: 0}
  open: {start: scratch, gate: random, steps: 1000000, budget: 0.7}
  gated: {start: open, gate: learned, steps: 400000, budget: 0.075}
