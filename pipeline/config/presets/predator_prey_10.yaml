extends: quick
rounds:
  silent: {cycles: 450}
  open: {cycles: 400, budget: 0.6}
  gated: {cycles: 400, budget: 0.022}
initiator: {explore: 0.002, refit_every: 20, episodes: 2048}
advantages: {gamma: 0.99}
train: {episodes: 384, lr: 0.01, entropy: 0.05, adapt: 0.7}
evaluate: {greedy: true}
