# Training uses the task's own reward, and the metrics report the paper's.
env:
  id: navigation
  options: {agents: 50, max_steps: 100}
rounds:
  silent: {start: scratch, gate: never, steps: null, budget: 0}
  open: {start: scratch, gate: random, steps: 250000, budget: 0.7}
  gated: {start: open, gate: learned, steps: 80000, budget: 0.1}
