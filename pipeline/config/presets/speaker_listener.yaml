# mpe2's speaker sees the goal and its listener moves, with their own speech muted. Requires the pettingzoo extra.
env:
  id: speaker_listener
  options: {}
rounds:
  silent: {start: scratch, gate: never, steps: null, budget: 0}
  open: {start: scratch, gate: random, steps: 500000, budget: 0.7}
  gated: {start: open, gate: learned, steps: 250000, budget: 0.038}
