extends: traffic_junction_medium
env:
  options: {level: hard}
rounds:
  silent_light: {cycles: 80, env_options: {arrival_rate: 0.02}}
  silent: {cycles: 551}
  open_light: {cycles: 80, env_options: {arrival_rate: 0.02}}
  open: {cycles: 220}
  gated: {cycles: 330, budget: 0.19}
initiator: {episodes: 128}
collect: {episodes: 32}
train: {episodes: 32}
