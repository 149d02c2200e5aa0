# Level-based foraging: two agents must load each item together. Requires the lbforaging extra.
env:
  id: gymnasium:make
  options: {id: "lbforaging:Foraging-2s-8x8-2p-2f-coop-v3"}
  score: team_return
rounds:
  silent: {start: scratch, gate: never, steps: null, budget: 0}
  open: {start: scratch, gate: random, steps: 490000, budget: 0.7}
  gated: {start: open, gate: learned, steps: 150000, budget: auto}
