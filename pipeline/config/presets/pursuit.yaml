# Eight pursuers surround evaders, which they observe as an image. Requires the sisl extra.
env:
  id: pettingzoo.sisl.pursuit_v6:parallel_env
  options: {}
rounds:
  silent: {start: scratch, gate: never, steps: null, budget: 0}
  open: {start: scratch, gate: random, steps: 200000, budget: 0.7}
  gated: {start: open, gate: learned, steps: 100000, budget: auto}
