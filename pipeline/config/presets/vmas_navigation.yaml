# Requires the vmas extra.
env:
  id: vmas:make_env
  options: {scenario: navigation, n_agents: 3, max_steps: 60}
rounds:
  silent: {start: scratch, gate: never, steps: null, budget: 0}
  open: {start: scratch, gate: random, steps: 300000, budget: 0.7}
  gated: {start: open, gate: learned, steps: 150000, budget: auto}
