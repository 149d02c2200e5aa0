# Three agents carry a package on a beam to its goal. Requires the vmas extra.
env:
  id: vmas:make_env
  options: {scenario: balance, n_agents: 3, max_steps: 100}
rounds:
  silent: {start: scratch, gate: never, steps: null, budget: 0}
  open: {start: scratch, gate: random, steps: 600000, budget: 0.7}
  gated: {start: open, gate: learned, steps: 300000, budget: auto}
