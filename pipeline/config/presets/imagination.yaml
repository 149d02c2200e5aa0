# A push can make the puzzle unsolvable, so looking ahead should pay. A team of one has one round.
env:
  id: box_pushing
  options: {size: 5, boxes: 1, walls: 3, max_steps: 25}
rounds:
  silent: {start: scratch, gate: never, steps: 500000, budget: 0}
imagination: {model: learned, depth: 2}
