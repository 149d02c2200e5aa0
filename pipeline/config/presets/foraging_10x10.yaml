# Level-based foraging with three agents and three items. Requires the lbforaging extra.
env:
  id: gymnasium:make
  options: {id: "lbforaging:Foraging-2s-10x10-3p-3f-v3"}
  score: team_return
rounds:
  silent: {start: scratch, gate: never, steps: null, budget: 0}
  open: {start: scratch, gate: random, steps: 2990000, budget: 0.7}
  gated: {start: open, gate: learned, steps: 1000000, budget: auto}
