# Four arms with as many steps each. The last two start from `open`, and then send equally rarely.
extends: quick
rounds:
  silent: {}
  always: {start: scratch, gate: always, steps: 1200000, budget: 1}
  open: {}
  random: {start: open, gate: random, steps: 600000, budget: 0.027}
  gated: {budget: 0.027}
