# A team of one has nobody to communicate with, so it has one round. Requires the minigrid extra.
env:
  id: gymnasium:make
  options: {id: "minigrid:MiniGrid-DoorKey-5x5-v0"}
rounds:
  silent: {start: scratch, gate: never, steps: 400000, budget: 0}
