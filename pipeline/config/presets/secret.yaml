# A task with a known answer: only an agent that holds a secret has anything to send.
env:
  id: secret
  options: {agents: 3, words: 4, chance: 0.5, max_steps: 4}
rounds:
  silent: {start: scratch, gate: never, steps: null, budget: 0}
  open: {start: scratch, gate: random, steps: 100000, budget: 0.7}
  gated: {start: open, gate: learned, steps: 100000, budget: auto}
