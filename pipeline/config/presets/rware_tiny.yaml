# Two warehouse robots deliver requested shelves. Requires the rware extra.
env:
  id: gymnasium:make
  options: {id: "rware:rware-tiny-2ag-v2"}
  score: team_return
rounds:
  silent: {start: scratch, gate: never, steps: null, budget: 0}
  open: {start: scratch, gate: random, steps: 5900000, budget: 0.7}
  gated: {start: open, gate: learned, steps: 1500000, budget: auto}
